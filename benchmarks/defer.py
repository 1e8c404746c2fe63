"""Measures what defer() adds to `import torch`, and what an answer costs.

Its Python needs lazyaccel and the CUDA wheel of torch. It exits 1 if the bar is missed.

Whole processes differ by more than defer() costs, so each round times both in one process: torch's
import, then all that defer() would have added to it. Whole processes are shown too, as a check.
"""

import argparse
import compileall
import json
import statistics
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from lazyaccel.testing import simulate

BAR, GOAL = 0.05, 0.01
PARTS = """
import json, sys
from time import process_time as now

class Counter:
    searches = 0
    def find_spec(self, *arguments):
        self.searches += 1

def search():
    '''The time of one search for a module, which asks defer()'s finder first.'''
    from importlib.util import find_spec
    start = now()
    for _ in range(20000):
        find_spec("__hello__")
    return (now() - start) / 20000

sys.meta_path.insert(0, counter := Counter())
start = now()
import torch
imported = now() - start
sys.meta_path.remove(counter)
without = search()
start = now()
import lazyaccel
lazyaccel.defer()
added = now() - start + counter.searches * max(0, search() - without)

start = now()
assert torch.cuda.is_available() and lazyaccel.is_fork_safe()
first = now() - start
start = now()
for _ in range(200):
    torch.cuda.is_available()
print(json.dumps([added / imported, added, imported, first, (now() - start) / 200]))
"""
WHOLE = "{}import torch, time; print(time.process_time())"
DEFER = "import lazyaccel; lazyaccel.defer(); "


def output(code):
    return json.loads(subprocess.check_output([sys.executable, "-c", code]))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=7)
    rounds = range(parser.parse_args().rounds)
    torch = find_spec("torch")
    if not torch or not list(Path(torch.origin).parent.glob("lib/libtorch_cuda.so")):
        parser.error("this Python needs the CUDA wheel of torch")
    compileall.compile_dir(Path(find_spec("lazyaccel").origin).parent, quiet=1)
    with simulate(cuda=1):
        columns = list(zip(*(output(PARTS) for _ in rounds), strict=True))
    share, added, imported, first, later = map(statistics.median, columns)
    print(
        f"defer() adds {added * 1e3:.1f} ms of CPU time to an import of {imported:.2f} s: "
        f"{share:.2%} (rounds: {min(columns[0]):.2%} to {max(columns[0]):.2%}; "
        f"bar: {BAR:.0%}, goal: {GOAL:.0%})"
    )
    pairs = [(output(WHOLE.format("")), output(WHOLE.format(DEFER))) for _ in rounds]
    plain, deferred = map(min, zip(*pairs, strict=True))
    print(f"The fastest whole process: {plain:.2f} s plain, {deferred:.2f} s with defer()")
    print(f"is_available(), simulated: {first * 1e3:.1f} ms at first, then {later * 1e3:.2f} ms")
    return 0 if share <= BAR else 1


if __name__ == "__main__":
    sys.exit(main())
