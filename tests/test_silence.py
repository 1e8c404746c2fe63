"""Asking leaves no trace."""

from support import nvml
from support.machine import H100, gpu_address
from support.running import program, run


def test_every_query_even_those_that_need_children(
    machine, stand_in_nvml, stand_in_cuda, stand_in_calls, pocl
):
    machine.nvidia(["NVIDIA L4", H100])
    env = nvml.reporting(nvml.gpu(0, "NVIDIA L4"), nvml.gpu(1))
    env["STAND_IN_CUDA_DEVICES"] = f"{gpu_address(1)} {gpu_address(0)}"
    env["STAND_IN_NVML_INIT"] = "junk"
    done = run("-W", "error", "-X", "dev", program("ask_everything"), env=env)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
    assert stand_in_calls() == ["nvmlInit", "cuInit"]
