"""`current()` says "cuda" exactly where the real libcuda can start, and asks only when in doubt."""

import json
import re
import shutil
import subprocess

import pytest

import lazyaccel
from lazyaccel.testing import simulate
from support import gpu_model, native, needs, running
from support.machine import V100
from support.running import cli, shown
from support.specimens import torch_for

ASK = """
import ctypes, lazyaccel
def ask():
    chosen = lazyaccel.current(package="torch")
    count = lazyaccel.device_count(package="torch")
    assert (count, lazyaccel.device_type()) == ((1, "cuda") if chosen else (0, "cpu"))
    assert lazyaccel.is_available("cuda")
    return chosen
def starts():
    try:
        return ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
    except OSError:
        return False
"""
VERDICTS = "show([ask(), 'lazyaccel._child' in sys.modules, starts()])"
SETTLED, REFUSED = ["cuda", False, True], [None, True, False]
STUB = "int cuDriverGetVersion(int *v) { return 34; } int cuInit(int flags) { return 34; }"
ORIN = {
    "dev/nvgpu/igpu0/ctrl": "",
    "proc/device-tree/compatible": "nvidia,p3701-0005\0nvidia,tegra234\0",
}


@pytest.fixture
def searching(on_gpu, install):
    """Run on a model whose LD_LIBRARY_PATH is this folder alone, beside a CUDA 12 torch."""
    install(torch_for("sm_90", toolkit="12.2"))

    def choose(folder="", **options):
        on_gpu("H100", **options)
        running.on_model += ("env", f"LD_LIBRARY_PATH={folder}")

    return choose


@pytest.mark.parametrize(
    ("libcuda", "nvml", "toolkit"),
    [("595", False, "13.0"), ("550", True, "12.8"), ("595", True, "12.8"), ("595", True, "13.0")],
    ids=["its own", "its own, with no note", "a newer one", "a newer one that torch needs"],
)
def test_files_settle_a_healthy_machine(on_gpu, install, libcuda, nvml, toolkit):
    install(torch_for("sm_90", toolkit=toolkit))
    on_gpu("H100", libcuda=libcuda, nvml=nvml)
    assert shown(ASK, VERDICTS) == SETTLED


def test_a_missing_library(searching):
    searching()
    assert shown(ASK, VERDICTS) == REFUSED


def test_the_toolkits_stub(searching, tmp_path):
    native.library(tmp_path / "stubs/libcuda.so", STUB).with_suffix(".so.1").symlink_to(
        "libcuda.so"
    )
    searching(f"{tmp_path}/stubs:{gpu_model.LIBCUDA['595']}", nvml=False)
    assert shown(ASK, VERDICTS) == REFUSED


def test_a_library_older_than_the_kernel_module(searching):
    searching(gpu_model.LIBCUDA["535"], nvml=False)
    assert shown(ASK, VERDICTS) == REFUSED


def test_a_newer_library_that_only_cuinit_can_judge(searching):
    searching(gpu_model.LIBCUDA["550"], libcuda="535")
    assert shown(ASK, VERDICTS) == REFUSED


def test_a_workstations_gpu_is_not_taken_to_have_forward_compatibility(on_gpu, install):
    """Here cuInit accepts it all the same, and has the last word."""
    install(torch_for("sm_90", toolkit="12.2"))
    on_gpu("H100")
    rename = """
    from lazyaccel._backends.cuda import _scan
    read = _scan._information
    _scan._information = lambda address: {**read(address), "Model": "NVIDIA GeForce RTX 4090"}
    """
    assert shown(ASK, rename, VERDICTS) == ["cuda", True, True]


def test_a_blank_file_in_the_librarys_place(searching, tmp_path):
    """An image keeps one where the driver was mounted while it was built."""
    name = (gpu_model.LIBCUDA["595"] / "libcuda.so.1").resolve().name
    (tmp_path / name).touch()
    (tmp_path / "libcuda.so.1").symlink_to(name)
    searching(tmp_path, nvml=False)
    assert shown(ASK, VERDICTS) == REFUSED


@pytest.mark.parametrize(
    ("library", "kernel", "verdicts"),
    [
        *[(branch, branch, SETTLED) for branch in ("535", "595")],
        *[(library, "575", REFUSED) for library in ("535", "595")],
        ("595", "535", SETTLED),
    ],
)
def test_a_library_whose_name_has_no_version(searching, tmp_path, library, kernel, verdicts):
    """Apptainer binds the host's so."""
    shutil.copy(gpu_model.LIBCUDA[library] / "libcuda.so.1", tmp_path)
    searching(tmp_path, libcuda=kernel, nvml=False)
    assert shown(ASK, VERDICTS) == verdicts


def test_a_library_that_this_user_may_not_read(searching, tmp_path):
    shutil.copy(gpu_model.LIBCUDA["535"] / "libcuda.so.1", tmp_path)
    (tmp_path / "libcuda.so.1").chmod(0)
    searching(tmp_path, libcuda="535")
    assert shown(ASK, VERDICTS) == REFUSED


def test_a_stub_that_is_loaded_wins_over_a_sound_search_path(searching, tmp_path):
    stub = native.library(tmp_path / "libcuda.so.1", STUB, "-Wl,-soname,libcuda.so.1")
    searching(gpu_model.LIBCUDA["595"], nvml=False)
    assert shown(ASK, f"ctypes.CDLL('{stub}')", VERDICTS) == REFUSED


def test_a_caller_who_lists_backends_is_told_too(searching):
    searching()
    assert shown(ASK, "show([lazyaccel.current(among=['cuda']), starts()])") == [None, False]


def test_a_library_that_the_program_loads_by_its_path(searching):
    searching(nvml=False)
    load = f"ctypes.CDLL('{gpu_model.LIBCUDA['595']}/libcuda.so.1')"
    assert shown(ASK, f"show([ask(), bool({load}), ask(), starts()])") == [None, True, "cuda", True]


def test_the_search_path_is_the_one_that_the_process_began_with(searching):
    searching(gpu_model.LIBCUDA["595"], nvml=False)
    assert shown(ASK, "del os.environ['LD_LIBRARY_PATH']", VERDICTS) == SETTLED


def test_a_search_path_that_is_set_too_late_finds_nothing(searching):
    searching(nvml=False)
    change = f"os.environ['LD_LIBRARY_PATH'] = '{gpu_model.LIBCUDA['595']}'"
    assert shown(ASK, change, VERDICTS) == REFUSED


def test_the_report_starts_no_runtime(on_gpu, install, monkeypatch):
    install(torch_for("sm_90", toolkit="12.2"))
    on_gpu("H100")
    monkeypatch.setenv("LAZYACCEL_DEBUG", "1")
    started = [re.findall(r"to run .*:(\w+)", cli(*words).stderr) for words in ([], ["doctor"])]
    assert ["start" in str(each) or "ask_driver" in str(each) for each in started] == [False, True]


@needs.linux
@pytest.mark.parametrize("mark", [None, "etc/NIXOS", "etc/ld.so.cache"])
def test_what_a_machines_files_excuse(machine, install, mark):
    install(torch_for("sm_90"))
    machine.nvidia(1).write("usr/lib/os-release")
    machine.write("opt/driver/libcuda.so.580.65.06", "code" * 50_000)
    machine.link("opt/driver/libcuda.so.1", "libcuda.so.580.65.06")
    if mark:
        machine.write(mark, b"glibc-ld.so.cache1.1\xff\0/opt/driver/libcuda.so.1\0/lib/libc.so.6\0")
    assert chosen_without_a_driver() == ("cuda" if mark else None)


@needs.linux
@pytest.mark.parametrize(
    ("other", "chosen"), [("lib/locale", "cuda"), ("lib/x86_64-linux-gnu", None)]
)
def test_debians_loader_does_not_search_lib64(machine, install, other, chosen):
    install(torch_for("sm_90"))
    machine.nvidia(1).write(f"usr/{other}/any")
    machine.write("usr/lib64/libcuda.so.580.65.06", "code" * 50_000)
    machine.link("usr/lib64/libcuda.so.1", "libcuda.so.580.65.06")
    assert chosen_without_a_driver() == chosen


def chosen_without_a_driver():
    """No libcuda is on this computer's search path, so any child would say no."""
    if "libcuda.so.1" in subprocess.getoutput("/sbin/ldconfig -p"):
        pytest.skip("needs a machine without an NVIDIA driver")
    return shown(ASK, "show(ask())")


@pytest.mark.slow
def test_a_snapshot_keeps_the_answer_and_an_older_one_keeps_its_own(searching):
    searching()
    snapshot = json.loads(cli("snapshot").stdout)
    with simulate(snapshot), pytest.raises(lazyaccel.NoAcceleratorError, match="cannot load the"):
        lazyaccel.current(package="torch", required=True)
    with simulate({**snapshot, "facts": {}}):
        assert lazyaccel.current(package="torch") == "cuda"


@pytest.mark.slow
@pytest.mark.parametrize("is_compat", [True, False])
def test_the_report_says_what_makes_an_old_driver_run_a_new_cuda(on_gpu, is_compat):
    on_gpu("H100", nvml=is_compat)
    text = " ".join(cli().stdout.split())
    assert "which runs cuda up to 13.2" in text
    assert ("13.2 through the compat library" in text) == is_compat


@pytest.mark.parametrize(("mask", "chosen"), [("0", "cuda"), ("1", None), ("1,0", "cuda")])
def test_a_mask_picks_the_model_that_has_no_code(mask, chosen):
    built, env = {"torch": {"cuda": "13.0"}}, {"CUDA_VISIBLE_DEVICES": mask}
    with simulate(cuda=["V100", "H100"], built=built, env=env):
        assert lazyaccel.current(package="torch") == chosen
        assert ([gpu.name for gpu in lazyaccel.devices("cuda")] == [V100]) == (chosen is None)


def test_mixed_models_that_all_have_code_cost_no_child(on_gpu, install, monkeypatch):
    install(torch_for("sm_75", "sm_90"))
    on_gpu("T4", "H100", nvml=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert shown(ASK, VERDICTS) == SETTLED


@pytest.mark.parametrize(
    ("release", "module", "toolkit", "chosen"),
    [
        ("R39", "595.78", "13.0", "cuda"),
        ("R39", None, "13.0", "cuda"),
        ("R36", "540.4.0", "13.0", None),
        ("R36", None, "13.2", None),
        ("R36", "540.4.0", "12.6", None),
    ],
)
def test_an_orin_runs_ordinary_code_from_jetpack_7(release, module, toolkit, chosen):
    files = {**ORIN, "etc/nv_tegra_release": f"# {release} (release), REVISION: 2.0"}
    files |= {"sys/module/nvidia/version": module} if module else {}
    with simulate({"files": files}, built=[lazyaccel.Build("torch", "cuda", toolkit, ("sm_80",))]):
        assert lazyaccel.current(package="torch") == chosen
