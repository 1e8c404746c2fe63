"""Checks real packages with `lazyaccel check-import`, and times it beside a plain import.

Run it with a Python that has lazyaccel and the CUDA wheel of torch, which takes 5 GB:

    pip install . torch==2.14.1 bitsandbytes==0.50.2
    python benchmarks/check_import.py

Other packages are checked if they are installed. It needs no GPU, and exits 1 if a verdict is not
the expected one or the cost is over the bar.
"""

import argparse
import compileall
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

BAR = 1.3

# The source of a module, and the culprit expected in it: None for a clean import.
CASES = {
    "import torch": None,
    "import bitsandbytes": "bitsandbytes/cextension.py",
    "import torch; assert torch.cuda.device_count() == 1": None,
    "import torch\nif torch.cuda.device_count(): torch.cuda.get_device_capability()": "case.py",
    "import torch; torch.cuda.is_available()": "case.py",
    "import triton": None,
    "import triton; triton.runtime.driver.active": "case.py",
    "import cupy": None,
    "import cupy; cupy.cuda.runtime.getDeviceCount()": "case.py",
    "import numba.cuda": None,
    "import numba.cuda; numba.cuda.is_available()": "case.py",
    "import jax": None,
    "import transformers": None,
    "import accelerate": None,
    "import lightning": None,
    "import onnxruntime": None,
}


def run(folder, *arguments):
    env = {**os.environ, "PYTHONPATH": str(folder)}
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)


def check_cases(folder):
    all_right = True
    for source, expected in CASES.items():
        label = source.replace("\n", "; ")
        if not find_spec(source.split()[1].rstrip(";").partition(".")[0]):
            print(f"{'not installed':13}  {label}")
            continue
        (folder / "case.py").write_text(source)
        done = run(folder, "-B", "-m", "lazyaccel", "check-import", "--json", "case")
        (found,) = json.loads(done.stdout)["modules"]
        culprit = found["starts"][0]["culprit"] if found["starts"] else None
        is_right = (
            culprit and culprit["path"].endswith(expected) if expected else done.returncode == 0
        )
        all_right = all_right and bool(is_right)
        where = f"  ({Path(culprit['path']).name}:{culprit['line']})" if culprit else ""
        print(f"{found['verdict']:13}  {label}{where}{'' if is_right else '  UNEXPECTED'}")
    return all_right


def measure(folder, rounds):
    """Whole processes by the wall clock, taking turns, after one round to warm the caches."""
    commands = {
        'python -c "import torch"': ("-c", "import torch"),
        "lazyaccel check-import torch": ("-m", "lazyaccel", "check-import", "torch"),
    }
    seconds = {name: [] for name in commands}
    for _ in range(rounds + 1):
        for name, arguments in commands.items():
            start = time.perf_counter()
            run(folder, *arguments).check_returncode()
            seconds[name].append(time.perf_counter() - start)
    ratios = []
    for summary in (min, statistics.median):
        plain, checked = (summary(times[1:]) for times in seconds.values())
        ratios.append(checked / plain)
        print(
            f"{summary.__name__:6} of {rounds}: plain import {plain:.2f} s, "
            f"check-import {checked:.2f} s, ratio {ratios[-1]:.2f} (bar: {BAR})"
        )
    return ratios[0] <= BAR


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--only", choices=["cases", "cost"])
    arguments = parser.parse_args()
    torch = find_spec("torch")
    if not torch or not list(Path(torch.origin).parent.glob("lib/libtorch_cuda.so")):
        parser.error("this Python needs the CUDA wheel of torch")
    with tempfile.TemporaryDirectory() as name:
        # A compiled copy, as an installation is.
        folder = Path(name)
        shutil.copytree(Path(find_spec("lazyaccel").origin).parent, folder / "lazyaccel")
        compileall.compile_dir(folder, quiet=1)
        verdicts_hold = arguments.only == "cost" or check_cases(folder)
        cost_holds = arguments.only == "cases" or measure(folder, arguments.rounds)
    return 0 if verdicts_hold and cost_holds else 1


if __name__ == "__main__":
    sys.exit(main())
