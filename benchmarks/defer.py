"""Measures what defer() and its answers cost, on NVIDIA's real driver over a modelled H100.

    scripts/fetch-runtimes && pip install . --requirement .ci/wheels.txt
    python benchmarks/defer.py

Whole processes differ by more than defer() costs, so each round times both sides of a ratio in one
process. The model has none of hardware's delays: there, a start of the driver can take seconds.
"""

import argparse
import compileall
import json
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support import gpu_model

ROUND = """
import json, sys, threading, timeit
from time import perf_counter as now

def seconds(work):
    start = now()
    work()
    return now() - start

def each_import():
    def work():
        sys.modules.pop("empty", None)
        import empty
    return min(timeit.repeat(work, number=200, repeat=5)) / 200

def repeated():
    return min(timeit.repeat(torch.cuda.is_available, number=5000, repeat=5))

def defer():
    import lazyaccel
    lazyaccel.defer()

def first_questions():
    assert torch.cuda.is_available()
    torch.cuda.get_device_name(), torch.cuda.get_arch_list(), torch.__config__.show()

def free_memory():
    return min(timeit.repeat(torch.cuda.mem_get_info, number=1, repeat=3))

before = len(sys.modules)
importing = seconds(lambda: __import__("torch"))
import torch
modules, plain_import = len(sys.modules) - before, each_import()
added = seconds(defer) + modules * max(0, each_import() - plain_import)
lazyaccel = sys.modules["lazyaccel"]
first = seconds(first_questions)
for _ in range(200):
    threading.Thread(target=threading.Event().wait, daemon=True).start()
lazyaccel.refresh()
beside_threads, deferred = seconds(first_questions), repeated()
weights = b"x" * (int(sys.argv[1]) << 30)
free = free_memory()
assert lazyaccel.is_fork_safe()
own_first = seconds(lambda: (torch.cuda.init(), torch.cuda.mem_get_info()))  # torch's from now on
ratios = [each / importing for each in (added, first, beside_threads)]
print(json.dumps([*ratios, deferred / repeated(), free / own_first, free / free_memory()]))
"""
LABELS = (
    "what defer() adds to `import torch`, as a share of it",
    "the first is_available, name, get_arch_list and __config__.show, against `import torch`",
    "the same beside 200 threads",
    "a repeated is_available() beside 200 threads, against torch's own",
    "mem_get_info() in a large parent, against torch's own first call, which starts CUDA",
    "the same, against torch's own later calls",
)
# Each copy that starts the driver adds a letter to a file.
STARTS = """
import ctypes, os, sys, lazyaccel
from lazyaccel._defer import _copy
serve = _copy._Copy._serve
def counting(*arguments):
    serve(*arguments)
    if ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0:
        os.write(os.open("starts", os.O_WRONLY | os.O_APPEND | os.O_CREAT), b"x")
_copy._Copy._serve = counting
lazyaccel.defer()
import bitsandbytes
from transformers import Trainer
assert lazyaccel.is_fork_safe()
print(os.path.getsize("starts"))
"""


def start_up(folder):
    def once(code):
        began = time.perf_counter()
        subprocess.run([sys.executable, "-c", code], cwd=folder, check=True)
        return time.perf_counter() - began

    return statistics.median(
        once("import lazyaccel; lazyaccel.defer()") / once("pass") for _ in range(21)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--gigabytes", type=int, default=3, help="the large parent's size")
    options = parser.parse_args()
    rounds = range(options.rounds)
    compileall.compile_dir(Path(find_spec("lazyaccel").origin).parent, quiet=1)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "empty.py").touch()

        def output(code):
            command = [
                *gpu_model.command("H100"),
                sys.executable,
                "-c",
                code,
                str(options.gigabytes),
            ]
            return json.loads(subprocess.check_output(command, cwd=folder))

        columns = zip(*(output(ROUND) for _ in rounds), strict=True)
        for label, ratios in zip(LABELS, columns, strict=True):
            spread = f"{min(ratios):.3f} to {max(ratios):.3f}"
            print(f"{statistics.median(ratios):.3f}x ({spread}): {label}")
        print(f"{output(STARTS)}: starts of the driver for bitsandbytes and Trainer")
        print(f"{start_up(folder):.2f}x: Python's start with defer(), against without")


if __name__ == "__main__":
    main()
