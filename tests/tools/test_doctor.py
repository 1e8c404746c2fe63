"""`lazyaccel doctor`, and current()'s agreement with it, on simulated machines."""

import compileall
import ctypes.util
import importlib.util
import json
import os
import shutil
from pathlib import Path

import pytest

import lazyaccel
from lazyaccel._tools.doctor import _states
from support import libraries, needs, nvml
from support.binaries import bundle, elf
from support.machine import gpu_address
from support.running import IS_ROOT, PRELUDE, run
from support.vendors import amd

OLD, NEW = "550.144.03", "580.65.06"
AMD_GPU = "0000:c5:00.0"


def torch_for(cuda=None, hip=None):
    return {"torch/__init__.py": "", "torch/version.py": f"cuda = {cuda!r}\nhip = {hip!r}\n"}


CUPY_12 = {"cupy/__init__.py": "", "cupy_cuda12x-14.3.0.dist-info/METADATA": ""}
CUDA_PYTHON = {"cuda/bindings/__init__.py": ""}


@pytest.fixture(scope="session")
def lazyaccel_alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    source = Path(lazyaccel.__file__).parent
    shutil.copytree(source, folder / "lazyaccel", copy_function=shutil.copy)  # Wine has no copy2.
    shutil.copy(importlib.util.find_spec("pynvml").origin, folder)
    packaging = Path(importlib.util.find_spec("packaging").origin).parent
    shutil.copytree(packaging, folder / "packaging", copy_function=shutil.copy)
    compileall.compile_dir(folder, quiet=1)
    return folder


@pytest.fixture(autouse=True)
def _only_what_is_installed_here(install, machine, lazyaccel_alone, monkeypatch):
    """Children run with -S, and so see only lazyaccel, pynvml and what a test installs."""
    monkeypatch.setenv("PYTHONPATH", f"{install({})}{os.pathsep}{lazyaccel_alone}")
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)


@pytest.fixture(scope="session")
def build_libcuda(tmp_path_factory):
    return libraries.builder(tmp_path_factory)


@pytest.fixture
def libcuda(build_libcuda, monkeypatch):
    def put_first(*arguments, **options):
        folder = build_libcuda(*arguments, **options)
        monkeypatch.setenv("LD_LIBRARY_PATH", str(folder), prepend=":")
        return folder

    return put_first


@pytest.fixture
def healthy(machine, libcuda):
    libcuda(NEW, 13000)
    return machine.nvidia(4)


def cli(*arguments, **options):
    return run("-S", "-m", "lazyaccel", *arguments, **options)


def shown(code):
    done = run("-S", "-c", f"{PRELUDE}\nimport lazyaccel\n{code}")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


class Report:
    def __init__(self, *before, **env):
        done = cli(*before, "doctor", "--json", env=env)
        assert done.stderr == ""
        self.json = json.loads(done.stdout)
        findings = self.json["findings"]
        self.current = self.json["current"]
        self.faults = [f["code"] for f in findings if f["is_fault"]]
        self.notes = [f["code"] for f in findings if not f["is_fault"]]
        self.text = "\n".join(f"{f['problem']} {f['advice']}" for f in findings)
        assert done.returncode == bool(self.faults) == (not self.json["ok"])
        assert all(f["problem"] and f["advice"] for f in findings)


def add_amd_gpu(machine, *, integrated=False):
    machine.pci(AMD_GPU, 0x1002, 0x150E if integrated else 0x740F, 0x038000, driver="amdgpu")
    properties = {
        "cpu_cores_count": 0,
        "simd_count": 32,
        "gfx_target_version": 110500 if integrated else 90010,
        "vendor_id": 0x1002,
        "device_id": 0x150E if integrated else 0x740F,
        "location_id": 0xC500,
        "domain": 0,
        "drm_render_minor": 128,
        "unique_id": 0 if integrated else 77,
    }
    nodes = "sys/devices/virtual/kfd/kfd/topology/nodes"
    machine.write(f"{nodes}/0/properties", "cpu_cores_count 8\nsimd_count 0\n")
    machine.write(f"{nodes}/0/gpu_id", "0\n")
    machine.write(f"{nodes}/1/properties", "".join(f"{k} {v}\n" for k, v in properties.items()))
    machine.write(f"{nodes}/1/gpu_id", "4242\n")
    machine.link("sys/class/kfd/kfd", "../../devices/virtual/kfd/kfd")
    machine.write("dev/kfd")
    machine.write("dev/dri/renderD128")


# Builds


@pytest.mark.slow
def test_a_healthy_machine(healthy, install):
    install(torch_for(cuda="13.0"))
    done = cli("doctor")
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.startswith("No fault. This process would use cuda, with 4 devices.\n  Che")


def test_no_accelerator_is_no_fault(install):
    install(torch_for(cuda="13.0"))
    done = cli("doctor")
    assert (done.returncode, done.stdout) == (0, "No fault. No accelerator was found.\n")


@pytest.mark.parametrize("installed", [{}, CUDA_PYTHON], ids=["nothing", "a binding"])
def test_no_framework_is_no_fault(healthy, install, installed):
    install(installed)
    assert Report().json["findings"] == []


def test_a_cpu_wheel_on_a_gpu_machine(healthy, install):
    """vllm-project/vllm#11739"""
    install(torch_for())
    report = Report()
    assert (report.faults, report.current) == (["not-built"], None)
    assert "torch is for the CPU alone" in report.text
    device, message = shown(
        "try: lazyaccel.current(package='torch', required=True)\n"
        "except lazyaccel.NoAcceleratorError as error: show([lazyaccel.device_type(), str(error)])"
    )
    assert device == "cpu"
    assert "cuda: a device is present, but torch was not built for it" in message


def test_a_binding_does_not_make_up_for_a_cpu_wheel(healthy, install):
    install(torch_for() | CUDA_PYTHON)
    assert Report().faults == ["not-built"]


def test_a_wrong_vendor_wheel(healthy, install):
    install(torch_for(hip="6.4"))
    report = Report()
    assert report.faults == ["not-built"]
    assert "torch is for rocm" in report.text


def test_a_cpu_wheel_beside_a_cuda_build_is_a_note(healthy, install):
    install(torch_for() | CUPY_12)
    report = Report()
    assert (report.faults, report.notes, report.current) == ([], ["not-built"], "cuda")


@pytest.mark.slow
def test_a_rocm_build_beside_both_vendors_gpus(healthy, install):
    """lemonade-sdk/lemonade#1863"""
    add_amd_gpu(healthy)
    library = elf({".hip_fatbin": bundle("gfx90a")})
    install(torch_for(hip="6.4") | {"torch/lib/libtorch_hip.so": library})
    report = Report()
    assert report.current == "rocm"
    assert [(f["backend"], f["code"]) for f in report.json["findings"]] == [("cuda", "not-built")]
    forced = Report(LAZYACCEL_BACKEND="cuda")
    assert (forced.current, forced.notes) == ("cuda", ["override"])


@pytest.mark.slow
@pytest.mark.parametrize("denied", [(), ("dev/kfd",)], ids=["usable", "denied"])
def test_an_integrated_gpu_that_is_wanted_by_nobody_is_excused(healthy, install, denied):
    add_amd_gpu(healthy, integrated=True)
    healthy.deny(*denied)
    install(torch_for(cuda="13.0"))
    report = Report()
    assert report.faults == []
    assert "integrated GPU beside a working one" in report.text
    install(torch_for(hip="6.4"))
    faults = {f["backend"] for f in Report().json["findings"] if f["is_fault"]}
    assert ("rocm" in faults) == bool(denied)


def test_a_discrete_gpu_beside_a_working_one_is_not_excused(healthy, install):
    add_amd_gpu(healthy)
    install(torch_for(cuda="13.0"))
    report = Report()
    assert report.faults == ["not-built"]
    assert "may replace the build with which torch uses cuda" in " ".join(report.text.split())


# A build too new for the driver


@pytest.mark.slow
def test_a_build_too_new_for_the_driver(machine, libcuda, install):
    machine.nvidia(1, version=OLD)
    libcuda(OLD, 12040)
    install(torch_for(cuda="13.0") | CUDA_PYTHON)  # as torch's CUDA wheel brings it along
    report = Report()
    assert (report.faults, report.current) == (["build-too-new"], None)
    objection = f"torch was built for CUDA 13.0, but driver {OLD} runs only CUDA 12.4"
    assert objection in report.text
    assert "580 or later" in report.text
    *choices, message, mapped = shown(
        "try: lazyaccel.current(required=True)\n"
        "except lazyaccel.NoAcceleratorError as error: message = str(error)\n"
        "from lazyaccel import current\n"
        "show([current(package='torch'), current(package='cuda-python'), current(among=['cuda']),"
        " current(check_available=False), message, 'libcuda' in open('/proc/self/maps').read()])"
    )
    assert choices == [None, "cuda", "cuda", "cuda"]
    assert objection in message
    assert not mapped


def test_another_framework_that_fits_makes_it_a_note(machine, libcuda, install):
    machine.nvidia(1, version=OLD)
    libcuda(OLD, 12040)
    install(torch_for(cuda="13.0") | CUPY_12)
    report = Report()
    assert (report.faults, report.notes, report.current) == ([], ["build-too-new"], "cuda")


@pytest.mark.parametrize(
    ("toolkit", "driver"), [("12.8", OLD), ("12.9", "525.60.13"), ("13.0", NEW), ("11.8", NEW)]
)
def test_a_new_enough_module_costs_current_nothing(machine, install, toolkit, driver):
    machine.nvidia(1, version=driver)
    install(torch_for(cuda=toolkit))
    choice, modules = shown("show([lazyaccel.current(), list(sys.modules)])")
    assert choice == "cuda"
    assert not {"subprocess", "ctypes", "lazyaccel._backends.cuda._libcuda"} & set(modules)


@pytest.mark.parametrize(("version", "choice"), [(13040, None), (14000, "cuda")])
def test_libcuda_decides_for_a_cuda_newer_than_the_table(
    machine, libcuda, install, version, choice
):
    machine.nvidia(1, version="640.10")
    libcuda("640.10", version)
    install(torch_for(cuda="14.0"))
    assert Report().current == choice


@pytest.mark.parametrize(
    ("model", "driver", "why_not"),
    [
        ("NVIDIA L4", "535.54.03", None),
        ("NVIDIA L4", OLD, "accepts only the branches 535, 570, 580, 590, 595"),
        ("NVIDIA GeForce RTX 4090", "535.54.03", "has no forward compatibility"),
    ],
)
@pytest.mark.parametrize("real_libcuda", ["13.2.0"], indirect=True)
def test_nvidias_forward_compatible_libcuda(machine, install, real_libcuda, model, driver, why_not):
    machine.nvidia([model], version=driver)
    install(torch_for(cuda="13.0"))
    report = Report()
    if why_not:
        assert (report.faults, report.current) == (["library-mismatch", "build-too-new"], None)
        assert why_not in report.text
    else:
        assert (report.json["findings"], report.current) == ([], "cuda")


def test_a_libcuda_that_is_already_loaded_wins(machine, libcuda, build_libcuda, install):
    machine.nvidia(1, version=OLD)
    libcuda(OLD, 12040)
    install(torch_for(cuda="13.0"))
    newer = build_libcuda(NEW, 13000) / "libcuda.so.1"
    assert shown(f"import ctypes; ctypes.CDLL('{newer}'); show(lazyaccel.current())") == "cuda"


@pytest.mark.parametrize(
    ("module", "version", "toolkit", "faults"),
    [
        ("35.3.1", 11040, "11.4", []),
        ("35.3.1", 11040, "12.2", ["build-too-new"]),
        ("540.4.0", 12060, "12.6", []),
        ("540.4.0", 12060, "13.0", ["build-too-new"]),
    ],
)
def test_a_jetsons_module_version_is_no_branch(
    machine, libcuda, install, module, version, toolkit, faults
):
    machine.write("etc/nv_tegra_release", "# R35 (release), REVISION: 3.1\n")
    machine.write("proc/driver/nvidia/version", f"NVRM version: NVIDIA UNIX  {module}  Release\n")
    machine.write("dev/nvidia0")
    machine.write("dev/nvhost-gpu")
    libcuda("1.1", version)
    install(torch_for(cuda=toolkit))
    report = Report()
    assert (report.faults, report.current) == (faults, None if faults else "cuda")
    assert ("JetPack" in report.text) == bool(faults)


@pytest.mark.parametrize(
    ("release", "toolkit", "faults"),
    [
        ("1.1", "12.8", []),
        ("1.1", "13.0", ["build-too-new"]),
        ("535.54.03", "12.8", ["library-mismatch"]),
    ],
    ids=["healthy", "too new", "a Linux driver's libcuda"],
)
def test_wsl(machine, libcuda, install, stand_in_nvml, release, toolkit, faults):
    install(torch_for(cuda=toolkit))
    machine.write("dev/dxg")
    libcuda(release, 12060)
    report = Report(STAND_IN_NVML_VERSION="560.94", **nvml.reporting(nvml.gpu(0, minor=-1)))
    assert report.faults == faults
    assert report.current == (None if toolkit == "13.0" else "cuda")


# The driver


def test_hardware_with_no_driver(machine):
    machine.pci(gpu_address(0), 0x10DE, 0x15F8, driver="nouveau")
    report = Report()
    assert report.faults == ["no-driver"]
    assert "bound to nouveau" in report.text
    assert "Install NVIDIA's driver" in report.text


@needs.linux
@pytest.mark.parametrize("in_container", [False, True])
def test_libcuda_is_missing(machine, install, in_container):
    if ctypes.util.find_library("cuda"):
        pytest.skip("needs a machine without libcuda")
    machine.nvidia(1, version=OLD)
    if in_container:
        machine.write(".dockerenv")
    install(torch_for(cuda="13.0"))
    report = Report()
    assert (report.faults, report.current) == (["library-missing", "build-too-new"], None)
    assert ("NVIDIA_DRIVER_CAPABILITIES" in report.text) == in_container


def test_libcuda_is_a_stub(healthy, libcuda):
    """numba/numba#9732"""
    folder = libcuda("", result=34)
    report = Report()
    assert report.faults == ["library-stub"]
    assert str(folder / "libcuda.so") in report.text
    assert shown(
        "import ctypes\n"
        "show([ctypes.CDLL('libcuda.so.1').cuInit(0), lazyaccel.is_initialized('cuda')])"
    ) == [34, False]


def test_a_stub_under_the_unversioned_name_does_no_harm(healthy, build_libcuda, tmp_path):
    """numba/numba#9732"""
    (tmp_path / "libcuda.so").symlink_to(build_libcuda("", result=34) / "libcuda.so")
    assert Report(LD_LIBRARY_PATH=f"{tmp_path}:{os.environ['LD_LIBRARY_PATH']}").faults == []


@pytest.mark.parametrize(
    ("release", "why"), [(OLD, "older than the module"), ("580.105.08", "was upgraded")]
)
def test_libcuda_does_not_match_the_module(healthy, libcuda, install, release, why):
    install(torch_for(cuda="12.8"))  # It cannot run, and is not to blame.
    libcuda(release, 13000)
    report = Report()
    assert report.faults == ["library-mismatch"]
    assert all(words in report.text for words in (release, NEW, why))


def test_under_a_root_the_runtime_is_not_tried(machine, stand_in_cuda, stand_in_calls):
    machine.nvidia(2)
    assert Report().json["findings"] == []
    assert stand_in_calls() == []


@pytest.mark.slow
def test_no_uvm(healthy):
    healthy.deny("dev/nvidia-uvm")
    assert "may not open /dev/nvidia-uvm" in Report().text
    healthy.remove("dev/nvidia-uvm")
    assert Report().faults == ["no-uvm"]
    healthy.write("usr/bin/nvidia-modprobe")  # which creates it at the first use
    report = Report()
    assert (report.faults, report.notes) == ([], ["no-uvm"])
    healthy.write(".dockerenv")
    assert Report().faults == ["no-uvm"]


def test_every_gpu_is_excluded(machine):
    machine.nvidia(1).edit_gpu(0, "Excluded:\t No", "Excluded:\t Yes")
    assert Report().faults == ["excluded"]


PLUGIN = """
from lazyaccel import Backend, Inventory
class Acme(Backend):
    name = "acme"
    def scan(self, details):
        return {}
BACKEND = Acme()
"""


@pytest.mark.parametrize(
    ("source", "faults", "notes"),
    [
        ("import missing_sdk", [], ["plugin"]),
        (PLUGIN.format("1 / 0"), [], ["plugin"]),
        (PLUGIN.format("Inventory('broken', 'the card fell off the bus')"), ["broken"], []),
    ],
    ids=["no import", "a bug", "its driver"],
)
def test_a_broken_plugin_is_a_fault_only_if_it_blames_its_driver(
    healthy, install, source, faults, notes
):
    install({"lazyaccel_plugins/acme.py": source} | torch_for(cuda="13.0"))
    report = Report()
    assert (report.faults, report.notes, report.current) == (faults, notes, "cuda")


# Access


def test_a_container_started_without_gpus(machine):
    machine.write(".dockerenv")
    report = Report()
    assert (report.faults, report.notes) == ([], ["container"])
    machine.nvidia(1).remove("dev/nvidia0", "dev/nvidiactl", "dev/nvidia-uvm")
    report = Report()
    assert report.faults == ["container"]
    assert "--gpus all" in report.text


def test_being_granted_only_some_gpus_is_no_fault(healthy):
    healthy.deny("dev/nvidia0", "dev/nvidia3")
    assert Report().json["findings"] == []


@needs.posix
def test_a_mode_that_refuses_the_user(machine):
    machine.nvidia(1).deny("dev/nvidia0")
    report = Report()
    assert report.faults == ["permission"]
    assert "The mode of /dev/nvidia0 refuses this user" in report.text


@needs.posix
def test_a_cgroup(machine):
    """No test can make a device cgroup. It shows as access() refusing what the mode allows."""
    machine.nvidia(1)
    (finding,) = shown(
        "os.access = lambda path, mode: not path.endswith('/dev/nvidia0')\n"
        "from lazyaccel._tools.doctor import findings\n"
        "show(findings())"
    )
    assert (finding["code"], finding["is_fault"]) == ("cgroup", True)
    assert "srun --gpus" in finding["advice"]


def test_a_user_outside_the_render_group(machine):
    add_amd_gpu(machine)
    machine.deny("dev/kfd")
    report = Report()
    assert report.faults == ["permission"]
    assert "render" in report.text


@needs.posix
@pytest.mark.parametrize(
    ("gid", "members", "groups", "expected"),
    [
        (110, [], [], ("group", "render")),
        (110, ["ann"], [], ("login", "render")),
        (110, ["ann"], [110], ("cgroup", "")),
        (1001, [], [], ("group", "1001")),
        (0, [], [], ("mode", "")),
    ],
    ids=["outside", "just joined", "inside", "a person's group is not named", "root's"],
)
def test_why_a_node_of_mode_660_is_refused(monkeypatch, gid, members, groups, expected):
    import grp
    import pwd

    with monkeypatch.context() as patch:
        lazyaccel.is_available("cuda")  # The root is examined before os.stat is replaced.
        patch.setattr(os, "stat", lambda _: os.stat_result((0o20660, 0, 0, 1, 0, gid, *[0] * 4)))
        patch.setattr(os, "getuid", lambda: 1000)
        patch.setattr(os, "getgid", lambda: 1000)
        patch.setattr(os, "getgroups", lambda: groups)
        patch.setattr(grp, "getgrgid", lambda _: grp.struct_group(("render", "", gid, members)))
        patch.setattr(pwd, "getpwuid", lambda _: pwd.struct_passwd(("ann", *[0] * 6)))
        found = _states.refusal("/dev/kfd")
    assert found == expected


@needs.linux
def test_the_advice_names_the_nodes_real_group(machine):
    import grp

    if not IS_ROOT:
        pytest.skip("needs root, to give a file away")
    group = next(g for g in grp.getgrall() if 0 < g.gr_gid < 1000 and "root" not in g.gr_mem)
    add_amd_gpu(machine)
    os.chown(machine.root / "dev/kfd", 1, group.gr_gid)
    (machine.root / "dev/kfd").chmod(0o660)
    assert f"sudo usermod -aG {group.gr_name} $USER" in Report().text


# Masks


@pytest.mark.parametrize(
    ("mask", "faults", "notes"),
    [
        ("", ["masked"], []),
        ("-1", ["masked"], []),
        ("0,0", ["masked"], []),
        ("0,x,1", ["mask-cut-short"], []),
        ("0,1,2,3,4", [], ["mask-cut-short"]),
        ("2", [], []),
    ],
)
def test_masks(healthy, mask, faults, notes):
    report = Report(CUDA_VISIBLE_DEVICES=mask)
    assert (report.faults, report.notes) == (faults, notes)
    assert (f"CUDA_VISIBLE_DEVICES={mask!r}" in report.text) == bool(faults or notes)


def test_stacked_masks_are_both_quoted(machine):
    add_amd_gpu(machine)
    report = Report(ROCR_VISIBLE_DEVICES="0", HIP_VISIBLE_DEVICES="1")
    assert report.faults == ["masked"]
    assert "ROCR_VISIBLE_DEVICES='0'" in report.text
    assert "HIP_VISIBLE_DEVICES='1'" in report.text


def test_a_machines_text_cannot_drive_the_terminal(machine):
    machine.pci(gpu_address(0), 0x10DE, 0x15F8, driver="a\x1b[2J\nNo fault.")
    done = cli("doctor")
    assert done.returncode == 1
    assert r"a\x1b[2J\nNo" in done.stdout
    assert "\x1b" not in done.stdout


# Snapshots


@pytest.mark.slow
def test_a_snapshot_replays_with_the_same_findings(machine, libcuda, install, tmp_path):
    machine.nvidia(2, version=OLD).remove("dev/nvidia-uvm")
    add_amd_gpu(machine)
    machine.deny("dev/kfd")
    libcuda("535.54.03", 12020)
    install(torch_for(cuda="13.0"))
    live = Report(CUDA_VISIBLE_DEVICES="0,x")
    assert len(live.faults) == 6
    taken = cli("snapshot", env={"CUDA_VISIBLE_DEVICES": "0,x"})
    (tmp_path / "snapshot.json").write_text(taken.stdout)

    libcuda(NEW, 13000)
    install(torch_for())
    replayed = Report("--from", tmp_path / "snapshot.json", LAZYACCEL_ROOT="")
    assert replayed.faults == live.faults
    assert replayed.current == live.current
    assert "libcuda.so.535.54.03" in replayed.text
    assert "The mode of /dev/kfd" in replayed.text


@pytest.mark.slow
@pytest.mark.parametrize(
    "value", [None, 7, [], {"state": "found", "branches": 3}, {"state": "found", "colour": "red"}]
)
def test_nonsense_in_a_snapshot_is_only_a_note(healthy, tmp_path, value):
    snapshot = json.loads(cli("snapshot").stdout)
    (target,) = (name for name in snapshot["answers"] if "libcuda" in name)
    snapshot["answers"][target] = {"value": value}
    (tmp_path / "snapshot.json").write_text(json.dumps(snapshot))
    report = Report("--from", tmp_path / "snapshot.json")
    assert (report.faults, report.notes) == ([], ["library-unknown"])


def test_a_missing_node_is_no_matter_of_groups(machine):
    amd(machine).remove("dev/kfd")
    (finding,) = json.loads(cli("doctor", "--json").stdout)["findings"]
    assert (finding["code"], "/dev/kfd" in finding["problem"]) == ("no-node", True)
    assert "usermod" not in finding["advice"]


def test_a_cause_is_data_and_the_words_of_a_reason_are_not(install):
    plugin = """if True:
        from lazyaccel import Backend, Inventory
        class Acme(Backend):
            name = "acme"
            def scan(self, details):
                return Inventory("denied", "no container is to blame", cause="cgroup")
        BACKEND = Acme()"""
    install({"lazyaccel_plugins/acme.py": plugin})
    assert [f["code"] for f in json.loads(cli("doctor", "--json").stdout)["findings"]] == ["cgroup"]
