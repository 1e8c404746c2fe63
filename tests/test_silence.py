"""Asking leaves no trace."""

from support import nvml
from support.machine import H100, gpu_address
from support.running import run

ASK_EVERYTHING = """
import os, sys
def traces():
    try:
        children = os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        children = None
    return os.listdir("/proc/self/task"), os.listdir("/proc/self/fd"), dict(os.environ), children
before = traces()
opened = []
sys.addaudithook(lambda event, args: event == "open" and opened.append(str(args[0])))

import lazyaccel as a
for name in a.backends():
    a.is_built(name), a.is_available(name), a.probe(name), a.device_count(name), a.devices(name)
    a.device_type(name), a.dist_backend(name), a.in_bad_fork(name), a.is_initialized(name)
a.current(), a.devices(visible=False), a.device_type(), a.safe_start_method(), a.local_rank()
a.require_fork_safe(), a.worker_env(0)
assert [d.arch for d in a.devices("cuda")] == ["sm_90", "sm_89"] and a.device_count("opencl")
a.refresh()

assert traces() == before
nodes = ("/dev/", os.environ["LAZYACCEL_ROOT"] + "/dev/")
assert not [path for path in opened if path.startswith(nodes) and path != os.devnull]
assert not {"torch", "cuda", "pynvml", "pyopencl", "numpy"} & set(sys.modules)
with open("/proc/self/maps") as file:
    maps = file.read()
assert not [name for name in ("libcuda", "libnvidia", "libOpenCL", "libpocl") if name in maps]
"""


def test_every_query_even_those_that_need_children(
    machine, stand_in_nvml, stand_in_cuda, stand_in_calls, pocl
):
    machine.nvidia(["NVIDIA L4", H100])
    env = nvml.reporting(nvml.gpu(0, "NVIDIA L4"), nvml.gpu(1))
    env["STAND_IN_CUDA_DEVICES"] = f"{gpu_address(1)} {gpu_address(0)}"
    env["STAND_IN_NVML_INIT"] = "junk"
    done = run("-W", "error", "-X", "dev", "-c", ASK_EVERYTHING, env=env)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
    assert stand_in_calls() == ["nvmlInit", "cuInit"]
