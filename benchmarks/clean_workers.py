"""Measures how soon a DataLoader's workers start under clean_workers, and under "spawn".

    python benchmarks/clean_workers.py [--workers N] [--epochs N]

It needs Linux and torch, and exits 1 if the bar is missed. An epoch is timed from its start until
every worker has sent a batch, and until all have exited. With a GPU, the parent has used it first.
"""

import argparse
import statistics
import sys
import time

import torch

import lazyaccel

BAR = 20


class Records(torch.utils.data.Dataset):
    def __len__(self):
        return 1000

    def __getitem__(self, index):
        return torch.full([8], index)


def epoch(workers, method):
    """The milliseconds until its workers have started, and until they have also exited."""
    loader = torch.utils.data.DataLoader(
        Records(), num_workers=workers, multiprocessing_context=method
    )
    start = time.perf_counter()
    batches = iter(loader)
    for _ in range(workers):
        next(batches)
    started = time.perf_counter()
    del batches
    return (started - start) * 1000, (time.perf_counter() - start) * 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=6)
    options = parser.parse_args()
    if options.workers < 1 or options.epochs < 2:
        parser.error("it needs at least one worker and two epochs")
    lazyaccel.defer(clean_workers=True)
    if torch.cuda.is_available():
        torch.ones(8, device="cuda").sum()
    first, *later = (
        [*epoch(options.workers, "spawn"), *epoch(options.workers, None)]
        for _ in range(options.epochs)
    )
    theirs, their_whole, ours, our_whole = map(statistics.median, zip(*later, strict=True))
    print(f"Until each of {options.workers} workers has sent a batch")
    print(f"  first epoch    spawn {first[0]:6.0f} ms, clean workers {first[2]:6.0f} ms")
    print(f"  later epochs   spawn {theirs:6.0f} ms, clean workers {ours:6.0f} ms")
    print(f"  That is {theirs / ours:.0f} times sooner, and the bar is {BAR}.")
    print("Until they have exited too")
    print(f"  later epochs   spawn {their_whole:6.0f} ms, clean workers {our_whole:6.0f} ms")
    return 0 if theirs / ours >= BAR else 1


if __name__ == "__main__":
    sys.exit(main())
