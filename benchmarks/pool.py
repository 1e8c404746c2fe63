"""Measures lazyaccel.Pool beside ProcessPoolExecutor with "spawn", in the same run.

    python benchmarks/pool.py [--workers N] [--jobs N] [--rounds N]

It exits 1 if a bar is missed. The mixed load reads /proc, so that part needs Linux.
"""

import argparse
import multiprocessing
import os
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import lazyaccel

MIB = 1 << 20
THROUGHPUT_BAR = 0.8
HEAVY_MEMORY = 300 * MIB  # what a heavy job declares; it fills 95% of that
HEAVY_JOBS, HEAVY_SECONDS = 4, 1.0
LIGHT_JOBS, LIGHT_SECONDS = 200, 0.04


def standard_pool(workers):
    return ProcessPoolExecutor(workers, mp_context=multiprocessing.get_context("spawn"))


def compute(seconds):
    """Use CPU time. Sleeping would flatter whichever pool has more workers than cores."""
    end = time.process_time() + seconds
    while time.process_time() < end:
        sum(range(1000))


def heavy():
    block = b"x" * int(HEAVY_MEMORY * 0.95)
    compute(HEAVY_SECONDS)
    return len(block)


def pid_after_a_pause(_):
    time.sleep(0.05)
    return os.getpid()


def start_workers(pool, workers):
    """Start-up is no part of either measure."""
    pids = set()
    while len(pids) < workers:
        pids.update(pool.map(pid_after_a_pause, range(workers)))
    return pids


def jobs_per_second(make_pool, workers, jobs):
    with make_pool(workers) as pool:
        start_workers(pool, workers)
        start = time.perf_counter()
        futures = [pool.submit(abs, -number) for number in range(jobs)]
        assert [future.result() for future in futures] == list(range(jobs))
        return jobs / (time.perf_counter() - start)


def resident(pids):
    pages = sum(int(Path(f"/proc/{pid}/statm").read_text().split()[1]) for pid in pids)
    return pages * os.sysconf("SC_PAGE_SIZE")


def mixed_load(pool, workers):
    """The seconds taken, and the most memory that the workers held beyond their idle size."""
    with pool:
        pids = start_workers(pool, workers)
        samples, done = [resident(pids)], threading.Event()

        def sample():
            while not done.wait(0.02):
                samples.append(resident(pids))

        sampler = threading.Thread(target=sample)
        sampler.start()
        start = time.perf_counter()
        # The heavy jobs come together, as the files of one folder do in a build.
        if isinstance(pool, lazyaccel.Pool):
            futures = [pool.submit_heavy(HEAVY_MEMORY, heavy) for _ in range(HEAVY_JOBS)]
        else:
            futures = [pool.submit(heavy) for _ in range(HEAVY_JOBS)]
        futures += [pool.submit(compute, LIGHT_SECONDS) for _ in range(LIGHT_JOBS)]
        try:
            for future in futures:
                future.result()
            return time.perf_counter() - start, max(samples) - samples[0]
        finally:
            done.set()
            sampler.join()


def compare_throughput(workers, jobs, rounds):
    pools = (standard_pool, lazyaccel.Pool)
    rates = [[jobs_per_second(pool, workers, jobs) for pool in pools] for _ in range(rounds)]
    theirs, ours = map(max, zip(*rates, strict=True))
    print(f"{jobs} small jobs on {workers} workers, best of {rounds}")
    print(f"  {'ProcessPoolExecutor':<34}{theirs:8.0f} jobs/s")
    print(f"  {'lazyaccel.Pool':<34}{ours:8.0f} jobs/s")
    print(f"  ratio {ours / theirs:.2f}; the bar is {THROUGHPUT_BAR}")
    return ours / theirs >= THROUGHPUT_BAR


def compare_mixed_load(workers, rounds):
    fewer = workers // 2
    limit = fewer * HEAVY_MEMORY + HEAVY_MEMORY // 2
    rows = [
        ("ProcessPoolExecutor", workers, standard_pool),
        ("ProcessPoolExecutor", fewer, standard_pool),
        ("lazyaccel.Pool", workers, lambda count: lazyaccel.Pool(count, memory_limit=limit)),
    ]
    runs = [[mixed_load(make(count), count) for _, count, make in rows] for _ in range(rounds)]
    print(f"{HEAVY_JOBS} heavy and {LIGHT_JOBS} light jobs within {limit // MIB} MiB", end=", ")
    print(f"best time and worst peak of {rounds}")
    results = []
    for (name, count, _), row in zip(rows, zip(*runs, strict=True), strict=True):
        seconds, peak = min(run[0] for run in row), max(run[1] for run in row)
        results.append((seconds, peak))
        verdict = "within the limit" if peak <= limit else "over the limit"
        print(f"  {f'{name}({count})':<34}{seconds:8.2f} s {peak / MIB:6.0f} MiB  {verdict}")
    _, (lowered_seconds, _), (seconds, peak) = results
    print(f"  {lowered_seconds / seconds:.2f} times as fast as lowering the worker count")
    return peak <= limit and seconds < lowered_seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workers", type=int, default=2, choices=range(2, HEAVY_JOBS + 1))
    parser.add_argument("--jobs", type=int, default=20_000, help="how many small jobs")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if min(options.jobs, options.rounds) < 1:
        parser.error("--jobs and --rounds must be 1 or more")
    passed = compare_throughput(options.workers, options.jobs, options.rounds)
    if sys.platform == "linux":
        passed &= compare_mixed_load(options.workers, options.rounds)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
