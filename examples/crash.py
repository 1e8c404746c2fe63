"""Imports bitsandbytes, then forks a worker that starts CUDA. `lazyaccel run` cures the crash."""

import ctypes
import os
import signal

import bitsandbytes  # noqa: F401  It asks torch whether there is a GPU, and that starts CUDA.

if os.fork() == 0:
    os._exit(ctypes.CDLL("libcuda.so.1").cuInit(0))

code = os.waitstatus_to_exitcode(os.wait()[1])
outcomes = {0: "started CUDA", 3: "was refused by CUDA", 100: "ran, and found no GPU"}
if code < 0:
    print(f"the worker crashed with {signal.Signals(-code).name}")
else:
    print(f"the worker {outcomes.get(code, f'failed with code {code}')}")
