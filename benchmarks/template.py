"""Measures a worker that needs torch, from lazyaccel.get_context() and from "spawn".

    python benchmarks/template.py [--module NAME] [--rounds N]

It needs Linux, and exits 1 if a bar is missed. A worker's own memory is what it shares with no
other process. The parent has imported the module too, so the libraries' files count as shared.
The bars hold for the package, and for a module of the program's own that imports it. Each worker
runs this script, and "__main__" has the template hold the script's imports too.
"""

import argparse
import multiprocessing
import statistics
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path

import lazyaccel

SOONER_BAR = 50
MEMORY_BAR = 12  # MiB


def work(module, connection):
    imported = import_module(module)
    connection.send(imported.ones(8).sum().item() if module == "torch" else module)
    connection.recv()


def own_memory(pid):
    with open(f"/proc/{pid}/smaps_rollup") as sizes:
        return sum(int(line.split()[1]) for line in sizes if line.startswith("Private_")) / 1024


def one_worker(context, module):
    """The milliseconds from start() to its first result, the MiB that it then has, and the
    milliseconds that it takes to exit.
    """
    ours, theirs = context.Pipe()
    worker = context.Process(target=work, args=(module, theirs))
    start = time.perf_counter()
    worker.start()
    theirs.close()
    ours.recv()
    measured = (time.perf_counter() - start) * 1000, own_memory(worker.pid)
    start = time.perf_counter()
    ours.send(None)
    worker.join()
    return (*measured, (time.perf_counter() - start) * 1000)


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
    folder = tempfile.TemporaryDirectory()
    Path(folder.name, "own.py").write_text(f"import {module}")
    sys.path.append(folder.name)
    contexts = {"spawn": multiprocessing.get_context("spawn")}
    for preload in ([module], ["own"], [module, "__main__"]):
        contexts[f"get_context({preload})"] = lazyaccel.get_context(preload)
    first, *runs = (
        [one_worker(context, module) for context in contexts.values()]
        for _ in range(1 + options.rounds)
    )
    folder.cleanup()
    theirs, *ours = medians = [
        [statistics.median(column) for column in zip(*row, strict=True)]
        for row in zip(*runs, strict=True)
    ]
    print(f"A worker that needs {module}, from start() to its result, median of {options.rounds}")
    for name, (milliseconds, memory, ending) in zip(contexts, medians, strict=True):
        sooner = theirs[0] / milliseconds
        figures = f"{milliseconds:7.1f} ms {sooner:4.0f}x {memory:6.1f} MiB"
        print(f"  {name:<38}{figures}, and exits in {ending:.0f} ms")
    print(f"  The bars are {SOONER_BAR}x and {MEMORY_BAR} MiB.")
    print(f"  The first worker also waits for its template: {first[1][0]:.0f} ms")
    is_met = all(theirs[0] / each[0] >= SOONER_BAR and each[1] <= MEMORY_BAR for each in ours)
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
