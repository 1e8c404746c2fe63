"""What a host's signal handler raises reaches the host, from any line, and spoils no answer."""

import os

import pytest

from support import needs
from support.binaries import cuda_library
from support.machine import gpu_uuid
from support.running import TESTS, shown
from support.specimens import torch_for

pytestmark = [needs.linux, pytest.mark.slow]

SETUP = f"""
sys.path.append({str(TESTS / "programs")!r})
import lazyaccel
from signals import DISTINCT, KINDS, at_each_line
"""
PLUGIN = """
import lazyaccel
class Acme(lazyaccel.Backend):
    name = "acme"
    def scan(self, details):
        return lazyaccel.Inventory("available", devices=(lazyaccel.Device("acme"),))
BACKEND = Acme()
"""


def check(action, *, cold=False, every=1, at_least=100, before="", kinds="KINDS", **options):
    step = 1 if os.environ.get("LAZYACCEL_TEST_FUZZ") else every
    prepare = "lazyaccel.refresh" if cold else "int"
    code = f"show(at_each_line(lambda: {action}, {prepare}, {step}, {kinds}))"
    tried, faults = shown(SETUP, before, code, timeout=1200, **options)
    assert faults == []
    assert tried >= at_least


def test_the_check_notices_a_swallowed_error():
    _, faults = shown(SETUP, "show(at_each_line(lambda: os.path.exists('/'), kinds=[OSError]))")
    assert any("swallowed at" in each and "genericpath" in each for each in faults)


@pytest.mark.parametrize("cold", [True, False], ids=["cold", "warm"])
def test_queries(machine, install, cold):
    machine.nvidia(2)
    install(torch_for("sm_90"))
    action = "(lazyaccel.current(package='torch'), lazyaccel.devices('cuda', details=False))"
    check(action, cold=cold, every=5 if cold else 1, env={"CUDA_VISIBLE_DEVICES": gpu_uuid(1)})


def test_a_machine_without_gpus_and_a_plugin(machine, install):
    install({"lazyaccel_plugins/acme.py": PLUGIN})
    action = "[lazyaccel.probe(name) for name in ('acme', 'cuda', 'rocm')]"
    check(action, cold=True, every=3, kinds="DISTINCT")


def test_reading_a_packages_device_code(install):
    install({"kernels/__init__.py": "", "kernels/ops/_C.so": cuda_library("sm_90")})
    check("lazyaccel.builds('kernels')", cold=True, every=11, at_least=50)


def test_fork_hazards_with_the_driver_loaded(on_gpu):
    on_gpu("H100")
    before = "import ctypes; ctypes.CDLL('libcuda.so.1'); assert lazyaccel.is_fork_safe()"
    check("lazyaccel.fork_hazards()", every=2, before=before)


def test_waiting_for_a_child():
    before = "from lazyaccel._child import call; os.environ.clear()"
    check("call('operator:add', 1, 2)", every=11, at_least=20, before=before)
