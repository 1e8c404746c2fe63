"""Each row of the table in docs/migration.md, read from the page, on three machines."""

import os
import re
from contextlib import nullcontext

import pytest

import lazyaccel
from lazyaccel.testing import simulate, simulate_hazard
from support.running import HOME

PAGE = (HOME / "docs/migration.md").read_text(encoding="utf-8")
ROWS = dict(re.findall(r"^\| (.+?) \| `(.+?)` ", PAGE, re.M))
MACHINES = {
    "cuda": {"cuda": 2, "built": ["cuda"], "env": {"CUDA_VISIBLE_DEVICES": "1"}},
    "rocm": {"rocm": 2, "built": ["rocm"], "env": {"ROCR_VISIBLE_DEVICES": "1"}},
    "no GPU": {"built": ["cuda"]},
    "CPU torch": {"cuda": 2, "built": {"torch": []}},
}
SECOND_NODE = tuple(range(os.cpu_count() // 2, os.cpu_count()))


def each_gpu(on_cuda, on_rocm):
    return [on_cuda], [on_rocm], [], []


# By a part of the first column, with one answer for each machine.
ANSWERS = {
    'else "cpu"': ("cuda", "cuda", "cpu", "cpu"),
    "`torch.cuda.is_available()`": (True, True, False, False),
    "accelerator.is_available": (True, True, False, False),
    "current_accelerator": ("cuda", "rocm", "cuda", None),
    "cuda.device_count": (1, 1, 0, 0),
    "accelerator.device_count": (1, 1, 0, 0),
    "is_built": (True, True, True, False),
    "get_device_name": each_gpu("NVIDIA H100 80GB HBM3", "AMD Instinct MI300X"),
    "get_device_capability": each_gpu((9, 0), None),
    "gcnArchName": each_gpu("sm_90", "gfx942"),
    "total_memory": each_gpu(80 << 30, 192 << 30),
    "multi_processor_count": each_gpu(132, 304),
    "is_integrated": each_gpu(False, False),
    "is_bf16_supported": each_gpu(True, True),
    "mem_get_info": each_gpu(79 << 30, 191 << 30),
    "parsing": each_gpu("1", "1"),
    "GetIndex": each_gpu(1, 1),
    "pciDeviceId": each_gpu("10de:2330", "1002:74a1"),
    "writing": each_gpu({"CUDA_VISIBLE_DEVICES": "1"}, {"ROCR_VISIBLE_DEVICES": "1"}),
    "CpuAffinity": each_gpu(SECOND_NODE, SECOND_NODE),
    "P2PStatus": each_gpu(("0000:10:00.0",), ("0000:10:00.0",)),
    "FabricInfo": each_gpu(None, None),
    "ConfCompute": each_gpu(False, None),
    "get_default_backend": ("nccl", "nccl", "gloo", "gloo"),
    "is_initialized": (True, True, False, False),
    "in_bad_fork": (True, True, False, False),
}


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("question", ROWS)
def test_a_row(question, machine):
    (answers,) = (answers for part, answers in ANSWERS.items() if part in question)
    code = ROWS[question]
    if re.search(r"\bgpu\b", code):
        code = f"[{code} for gpu in devices(package='torch')]"
    names = {name: getattr(lazyaccel, name) for name in lazyaccel.__all__}
    has_started = machine in lazyaccel.backends()
    hazard = simulate_hazard(machine, inherited="fork" in code) if has_started else nullcontext()
    with simulate(**MACHINES[machine]), hazard:
        assert eval(code, names) == answers[list(MACHINES).index(machine)]


def test_no_row_has_gone_unread():
    assert len(ROWS) == len(ANSWERS) == len(re.findall(r"^\| ", PAGE, re.M)) - 1
