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

before = len(sys.modules)
importing = seconds(lambda: __import__("torch"))
import torch
modules, plain_import = len(sys.modules) - before, each_import()
added = seconds(defer) + modules * max(0, each_import() - plain_import)
first = seconds(first_questions)
for _ in range(200):
    threading.Thread(target=threading.Event().wait, daemon=True).start()
deferred = repeated()
assert sys.modules["lazyaccel"].is_fork_safe()
torch.cuda.init()  # From here on, torch answers for itself.
print(json.dumps([added / importing, first / importing, deferred / repeated()]))
"""
LABELS = (
    "what defer() adds to `import torch`, as a share of it",
    "the first is_available, name, get_arch_list and __config__.show, against `import torch`",
    "a repeated is_available() beside 200 threads, against torch's own",
)
# Each copy that starts the driver adds a letter to a file.
STARTS = """
import ctypes, os, sys, lazyaccel
from lazyaccel._defer import _copy
serve, log = _copy._serve, open("starts", "w")
def counting(*arguments):
    serve(*arguments)
    if ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0:
        os.write(log.fileno(), b"x")
_copy._serve = counting
lazyaccel.defer()
import bitsandbytes
from transformers import Trainer
assert lazyaccel.is_fork_safe()
print(os.path.getsize("starts"))
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=5)
    rounds = range(parser.parse_args().rounds)
    compileall.compile_dir(Path(find_spec("lazyaccel").origin).parent, quiet=1)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "empty.py").touch()

        def output(code):
            command = [*gpu_model.command("H100"), sys.executable, "-c", code]
            return json.loads(subprocess.check_output(command, cwd=folder))

        columns = zip(*(output(ROUND) for _ in rounds), strict=True)
        for label, ratios in zip(LABELS, columns, strict=True):
            spread = f"{min(ratios):.3f} to {max(ratios):.3f}"
            print(f"{statistics.median(ratios):.3f}x ({spread}): {label}")
        print(f"{output(STARTS)}: starts of the driver for bitsandbytes and Trainer")


if __name__ == "__main__":
    main()
