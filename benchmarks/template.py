"""Measures a worker that needs torch, from lazyaccel.get_context() and from "spawn".

    python benchmarks/template.py [--module NAME] [--rounds N]

It needs Linux, and exits 1 if a bar is missed. A worker's own memory is what it shares with no
other process. The parent has imported the module too, so the libraries' files count as shared.
"""

import argparse
import multiprocessing
import statistics
import sys
import time
from importlib import import_module

import lazyaccel

SOONER_BAR = 40
MEMORY_BAR = 15  # MiB


def work(module, connection):
    imported = import_module(module)
    connection.send(imported.ones(8).sum().item() if module == "torch" else module)
    connection.recv()


def own_memory(pid):
    with open(f"/proc/{pid}/smaps_rollup") as sizes:
        return sum(int(line.split()[1]) for line in sizes if line.startswith("Private_")) / 1024


def one_worker(context, module):
    """The milliseconds from start() to its first result, and the MiB that it then has."""
    ours, theirs = context.Pipe()
    worker = context.Process(target=work, args=(module, theirs))
    start = time.perf_counter()
    worker.start()
    theirs.close()
    ours.recv()
    measured = (time.perf_counter() - start) * 1000, own_memory(worker.pid)
    ours.send(None)
    worker.join()
    return measured


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--module", default="torch", help="what the worker needs")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be 1 or more")
    if sys.platform != "linux":
        parser.error("this needs Linux")
    import_module(module := options.module)
    contexts = multiprocessing.get_context("spawn"), lazyaccel.get_context([module])
    first, _ = one_worker(contexts[1], module)
    runs = [[one_worker(context, module) for context in contexts] for _ in range(options.rounds)]
    theirs, ours = (
        [statistics.median(column) for column in zip(*row, strict=True)]
        for row in zip(*runs, strict=True)
    )
    print(f"A worker that needs {module}, median of {options.rounds}")
    for name, (milliseconds, memory) in {"spawn": theirs, "lazyaccel.get_context": ours}.items():
        print(f"  {name:<24}{milliseconds:8.1f} ms to its first result {memory:7.1f} MiB")
    print(f"  {theirs[0] / ours[0]:.0f} times sooner; the bar is {SOONER_BAR}, in {MEMORY_BAR} MiB")
    print(f"  The first worker also waits for the template: {first:.0f} ms")
    return 0 if theirs[0] / ours[0] >= SOONER_BAR and ours[1] <= MEMORY_BAR else 1


if __name__ == "__main__":
    sys.exit(main())
