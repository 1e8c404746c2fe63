"""The backends that only a framework can start: all but cuda, rocm, xpu and opencl."""

import json
import os
import shutil
import types

import pytest

import lazyaccel
from lazyaccel._backends import registry
from lazyaccel._host import files
from support import native, needs
from support.machine import Machine
from support.running import program, really_on, run, shown
from support.vendors import (
    address,
    ascends,
    gaudis,
    mlus,
    musas,
    narrow,
    neurons,
    set_all,
    shown_numbers,
    tpus,
)

CHIPS, MODULES = "TPU_VISIBLE_CHIPS", "HABANA_VISIBLE_MODULES"
DEVICES, PATHS = "TPU_VISIBLE_DEVICES", "TPU_VISIBLE_DEVICE_PATHS"
CORES, ASCEND = "NEURON_RT_VISIBLE_CORES", "ASCEND_RT_VISIBLE_DEVICES"
# Each has four devices.
LAY_OUT = {
    "tpu": tpus,
    "hpu": gaudis,
    "neuron": neurons,
    "npu": ascends,
    "mlu": mlus,
    "musa": musas,
}
NODES = {
    "tpu": "dev/vfio/*",
    "hpu": "dev/accel/*",
    "neuron": "dev/neuron*",
    "npu": "dev/davinci[0-9]",
    "mlu": "dev/cambricon_dev*",
    "musa": "dev/mtgpu.*",
}


def test_priority_and_torchs_names(machine):
    names = lazyaccel.backends()
    assert " ".join(names) == "mtia cuda rocm xpu hpu npu neuron tpu mps mlu musa opencl"
    assert " ".join(map(lazyaccel.device_type, names[:-1])) == (
        "mtia cuda cuda xpu hpu npu xla xla mps mlu musa"
    )
    assert " ".join(map(lazyaccel.dist_backend, names[:-1])) == (
        "gloo nccl nccl xccl hccl hccl xla xla gloo cncl mccl"
    )


@pytest.mark.parametrize("backend", ["rocm", "xpu", *LAY_OUT, "mps", "mtia"])
def test_an_empty_machine(machine, backend):
    found = lazyaccel.probe(backend)
    assert (found.state, bool(found.reason)) == ("absent", True)


@needs.posix
@pytest.mark.parametrize("backend", LAY_OUT)
def test_a_container_without_the_nodes(machine, backend):
    LAY_OUT[backend](machine).write(".dockerenv")
    machine.remove(*machine.root.glob(NODES[backend]))
    found = lazyaccel.probe(backend)
    assert (found.state, "container" in found.reason) == ("denied", True)


@needs.posix
def test_nodes_that_may_not_be_opened(tmp_path):
    for backend, lay_out in LAY_OUT.items():
        machine = lay_out(Machine(tmp_path / backend))
        machine.deny(*machine.root.glob(NODES[backend]))
    code = f"""
        import lazyaccel
        def probe(backend):
            os.environ["LAZYACCEL_ROOT"] = os.path.join({str(tmp_path)!r}, backend)
            return lazyaccel.probe(backend)
        show([probe(backend) for backend in {list(LAY_OUT)}])
    """
    for found in shown(code):
        assert (found["state"], "may not open /dev/" in found["reason"]) == ("denied", True)


@pytest.mark.parametrize(
    ("backend", "vendor", "model"),
    [
        ("tpu", 0x1AE0, 0x0063),
        ("hpu", 0x1DA3, 0x1020),
        ("neuron", 0x1D0F, 0x7264),
        ("npu", 0x19E5, 0xD802),
        ("mlu", 0xCABC, 0x0370),
        ("musa", 0x1ED5, 0x0327),
    ],
)
def test_hardware_without_a_driver(machine, backend, vendor, model):
    machine.pci(address(0), vendor, model, 0x120000)
    found = lazyaccel.probe(backend)
    assert (found.state, address(0) in found.reason) == ("no-driver", True)


def test_ray_65034_vfio_and_accel_nodes_of_other_vendors_are_no_accelerator(machine):
    card = machine.nvidia(2).pci(address(0), 0x15B3, 0xC2D5, 0x080100, "vfio-pci")
    machine.link(f"{card}/iommu_group", "../../../kernel/iommu_groups/96")
    machine.write("dev/vfio/96")
    machine.write("sys/class/accel/accel0/device/vendor", "0x8086\n")
    machine.write("dev/accel/accel0")
    for number, vendor in enumerate((0x1AE0, 0x1D0F, 0x19E5), 1):  # network cards
        machine.pci(address(number), vendor, 0x0042, 0x020000, "nic")
    assert [lazyaccel.probe(backend).state for backend in LAY_OUT] == ["absent"] * 6
    assert lazyaccel.current(among=[*LAY_OUT, "cuda"]) == "cuda"


@pytest.mark.parametrize(
    ("backend", "variables", "expected"),
    [
        ("mlu", {"MLU_VISIBLE_DEVICES": "3,1"}, [3, 1]),
        ("mlu", {"CN_VISIBLE_DEVICES": "2"}, [2]),
        ("mlu", {"MLU_VISIBLE_DEVICES": "0", "CN_VISIBLE_DEVICES": "2"}, "unknown"),
        ("musa", {"MUSA_VISIBLE_DEVICES": "1,2"}, [1, 2]),
        ("musa", {"MUSA_VISIBLE_DEVICES": "9"}, "masked"),
        ("musa", {"MUSA_VISIBLE_DEVICES": ""}, "unknown"),
        ("tpu", {CHIPS: "2,3"}, [2, 3]),
        ("tpu", {"TPU_VISIBLE_DEVICES": "1"}, [1]),
        ("tpu", {CHIPS: "7"}, "masked"),
        ("tpu", {CHIPS: ""}, "unknown"),
        ("tpu", {CHIPS: "0,7"}, "unknown"),
        ("tpu", {CHIPS: "1,1"}, "unknown"),
        ("tpu", {CHIPS: "0", "TPU_VISIBLE_DEVICES": "1"}, "unknown"),
        ("tpu", {CHIPS: "1", DEVICES: "2,3"}, "unknown"),  # A v5e chip is one device.
        ("tpu", {CHIPS: "0", PATHS: "/dev/vfio/3,/dev/vfio/2"}, [3, 2]),
        ("tpu", {PATHS: "/dev/vfio/9"}, "unknown"),
        ("hpu", {MODULES: "0,5"}, [2, 0]),
        ("hpu", {MODULES: "0,5", "HLS_MODULE_ID": "5"}, [2, 0]),
        ("hpu", {"HLS_MODULE_ID": "5"}, [0, 1, 2, 3]),
        ("hpu", {"HLS_MODULE_ID": "1"}, [0, 1, 2, 3]),  # no such module
        ("hpu", {MODULES: "0,5", "HLS_MODULE_ID": "7"}, [3]),
        ("hpu", {"HABANA_VISIBLE_DEVICES": "1"}, [0, 1, 2, 3]),
        ("hpu", {MODULES: "1"}, "masked"),
        ("hpu", {MODULES: ""}, "unknown"),
        ("neuron", {CORES: "3"}, [3]),
        ("neuron", {CORES: "0-1,2"}, [0, 1, 2]),
        ("neuron", {CORES: "1,2", "NEURON_RT_NUM_CORES": "1"}, [1, 2]),
        ("neuron", {"NEURON_RT_NUM_CORES": "2"}, [0, 1]),
        ("neuron", {"NEURON_RT_NUM_CORES": "0"}, [0, 1, 2, 3]),
        ("neuron", {CORES: "4-" + "9" * 20}, "masked"),
        ("neuron", {CORES: "2-9"}, "unknown"),
        ("neuron", {CORES: "0,2"}, "unknown"),
        ("neuron", {CORES: ""}, "unknown"),
        ("neuron", {"NEURON_RT_NUM_CORES": "all"}, "unknown"),
        ("npu", {ASCEND: "1,3,"}, [1, 3]),
        ("npu", {ASCEND: "1,9"}, [1]),
        ("npu", {ASCEND: "0,1x,2"}, [0, 1]),
        ("npu", {ASCEND: "0,,2"}, [0]),
        ("npu", {"ASCEND_VISIBLE_DEVICES": "1"}, [0, 1, 2, 3]),
        ("npu", {ASCEND: ""}, "masked"),
        ("npu", {ASCEND: "1,0"}, "masked"),
        ("npu", {ASCEND: "1,1"}, "masked"),
    ],
)
def test_masks(machine, monkeypatch, backend, variables, expected):
    LAY_OUT[backend](machine)
    assert lazyaccel.device_count(backend) == 4
    set_all(monkeypatch, variables)
    if isinstance(expected, list):
        assert shown_numbers(backend) == expected
    else:
        found = lazyaccel.probe(backend)
        assert (found.state, shown_numbers(backend)) == (expected, [])
        assert all(f"{name}={value!r}" in found.reason for name, value in variables.items())


def bounds(chips, first):
    return {
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
        "TPU_PROCESS_PORT": str(8476 + first),
        **dict.fromkeys(("TPU_CHIPS_PER_PROCESS_BOUNDS", "TPU_CHIPS_PER_HOST_BOUNDS"), chips),
        **dict.fromkeys(("TPU_PROCESS_BOUNDS", "TPU_HOST_BOUNDS"), "1,1,1"),
    }


@pytest.mark.parametrize(
    ("backend", "parent", "indices", "expected"),
    [
        ("tpu", {CHIPS: "2,3"}, [1], {CHIPS: "3", **bounds("1,1,1", 3)}),
        ("tpu", {}, [2, 3], {CHIPS: "2,3", **bounds("1,2,1", 2)}),
        ("tpu", {}, [0, 1, 2, 3], {CHIPS: "0,1,2,3"}),
        (
            "tpu",
            {"TPU_VISIBLE_DEVICES": "2,3"},
            [0],
            {CHIPS: "2", "TPU_VISIBLE_DEVICES": "2", **bounds("1,1,1", 2)},
        ),
        (
            "tpu",
            {PATHS: "/dev/vfio/1,/dev/vfio/3"},
            [1],
            {CHIPS: "3", PATHS: "/dev/vfio/3", **bounds("1,1,1", 3)},
        ),
        ("hpu", {"HLS_MODULE_ID": "7"}, [0, 1], {MODULES: "5,2", "HLS_MODULE_ID": "5"}),
        ("hpu", {}, [0, 1], {MODULES: "5,2"}),
        ("hpu", {MODULES: "7,0"}, [1], {MODULES: "0", "HLS_MODULE_ID": "0"}),
        ("neuron", {}, [3], {CORES: "3"}),
        ("neuron", {CORES: "1-3"}, [1, 2], {CORES: "2-3"}),
        ("npu", {ASCEND: "1,3"}, [1], {ASCEND: "3"}),
        ("npu", {}, [3, 0], {ASCEND: "0,3"}),
    ],
)
def test_restricting(machine, monkeypatch, backend, parent, indices, expected):
    LAY_OUT[backend](machine)
    set_all(monkeypatch, parent)
    assert narrow(backend, indices, monkeypatch) == expected


@pytest.mark.parametrize(
    ("backend", "indices", "words"),
    [("tpu", [0, 1, 2], "1, 2, 4 or 8"), ("neuron", [3, 0], "consecutive")],
)
def test_what_no_mask_can_say_is_refused(machine, monkeypatch, backend, indices, words):
    LAY_OUT[backend](machine)
    with pytest.raises(lazyaccel.LazyAccelError, match=words):
        narrow(backend, indices, monkeypatch)


@pytest.mark.parametrize(
    ("model", "functions", "name", "gibibytes"),
    [(0x0027, 1, "TPU v3", 16), (0x005E, 1, "TPU v4", 32), (0x0076, 2, "TPU 7x", 192)],
)
def test_tpu_chips(machine, model, functions, name, gibibytes):
    tpus(machine, 6, model=model, functions=functions)
    machine.write(f"sys/bus/pci/devices/{address(5)}/subsystem_device", "0x004f\n")
    found = lazyaccel.devices("tpu")
    assert [chip.pci_address for chip in found] == list(map(address, range(6)))
    assert (found[5].name, found[5].memory) == (name, gibibytes << 30)


@pytest.mark.parametrize(
    ("chips", "halves", "expected"),
    [
        ("1", "2,3", [1]),
        ("2,3", "4,5,6,7", [2, 3]),
        ("1", "3", [1]),
        ("1", "1", [1]),
        ("1", "4", []),
    ],
)
def test_ray_names_a_7x_chip_and_its_halves(machine, monkeypatch, chips, halves, expected):
    tpus(machine, model=0x0076, functions=2)
    set_all(monkeypatch, {CHIPS: chips, DEVICES: halves})
    assert shown_numbers("tpu") == expected
    if len(expected) == 2:
        assert narrow("tpu", [1], monkeypatch)[DEVICES] == "6,7"


def test_two_workers_on_halves_of_a_tpu_host_do_not_collide(machine):
    tpus(machine, 8)
    workers = [lazyaccel.worker_env(rank, backend="tpu", per_worker=4) for rank in (0, 1)]
    assert workers == [
        {CHIPS: "0,1,2,3", **bounds("2,2,1", 0)},
        {CHIPS: "4,5,6,7", **bounds("2,2,1", 4)},
    ]


@pytest.mark.parametrize(
    ("backend", "bridges", "name"),
    [
        ("tpu", ["torch_tpu"], "tpu"),
        ("tpu", ["torch_xla"], "xla"),
        ("neuron", ["torch_neuronx"], "neuron"),
        ("neuron", ["torch_neuronx", "torch_xla"], "xla"),
    ],
)
def test_a_native_bridge_has_its_own_device_type(machine, install, backend, bridges, name):
    install({f"{bridge}/__init__.py": "" for bridge in bridges})
    assert (lazyaccel.device_type(backend), lazyaccel.dist_backend(backend)) == (name, name)


@pytest.mark.parametrize("model", [0x7564, 0x7565])
def test_a_trainium3_is_known_by_its_pci_id(machine, model):
    neurons(machine, [0], name="", model=model, cores=8)
    assert [core.name for core in lazyaccel.devices("neuron")] == ["Trainium3"] * 4


def test_a_gaudi_on_the_old_driver_without_a_module_id(machine, monkeypatch):
    machine.write("sys/class/habanalabs/hl0/device_type", "GAUDI\n")
    machine.write("sys/class/habanalabs/hl_controlD0/dev")
    machine.write("dev/hl0")
    assert [device.name for device in lazyaccel.devices("hpu")] == ["GAUDI"]
    with pytest.raises(lazyaccel.LazyAccelError, match="module id"):
        narrow("hpu", [0], monkeypatch)
    monkeypatch.setenv(MODULES, "0")
    assert lazyaccel.probe("hpu").state == "unknown"


@pytest.mark.parametrize(
    ("name", "grouping", "count"),
    [("Trainium2", None, 4), ("Trainium2", "1", 8), ("Trainium9", None, 0), ("Trainium9", "2", 4)],
)
def test_logical_neuron_cores(machine, monkeypatch, name, grouping, count):
    neurons(machine, [0], name=name, model=0x7364, cores=8)
    if grouping:
        monkeypatch.setenv("NEURON_LOGICAL_NC_CONFIG", grouping)
    assert lazyaccel.device_count("neuron") == count
    assert lazyaccel.probe("neuron").state == ("available" if count else "unknown")


def test_neuron_core_numbers_are_not_guessed_in_a_container(machine, monkeypatch):
    neurons(machine, [12, 13])
    first = lazyaccel.devices("neuron")[:1]
    assert registry.get("neuron").restrict(first) == {"NEURON_RT_NUM_CORES": "1"}
    monkeypatch.setenv(CORES, "0,1")
    assert lazyaccel.probe("neuron").state == "unknown"


def test_a_pods_neuron_cores_go_by_the_hosts_numbers(machine, monkeypatch):
    neurons(machine, [12, 13])
    monkeypatch.setenv(CORES, "25,26")
    cores = lazyaccel.devices("neuron")
    assert [(core.index, core.mask_id) for core in cores] == [(0, "25"), (1, "26")]
    assert registry.get("neuron").restrict(cores[1:]) == {CORES: "26"}
    monkeypatch.setenv(CORES, "26-28")
    assert lazyaccel.probe("neuron").state == "unknown"


def test_ascend_ids_count_the_devices_present(machine, monkeypatch):
    ascends(machine, [9, 10, 14])
    monkeypatch.setenv(ASCEND, "2,9")
    assert [device.name for device in lazyaccel.devices("npu")] == ["Ascend 910B"]
    assert f"{ASCEND}='2,9' is cut short" in lazyaccel.probe("npu").reason


@needs.posix
@pytest.mark.parametrize(
    ("release", "build", "state"),
    [
        ("24.1.0", "ARM64_T6041", "available"),
        ("21.3.0", "ARM64_T8101", "no-driver"),
        ("24.1.0", "ARM64_VMAPPLE", "unknown"),
        ("24.1.0", "X86_64", "unknown"),
    ],
)
def test_macs(machine, monkeypatch, release, build, state):
    version = f"Darwin Kernel Version {release}: Thu Oct 10 2024; root:xnu-1~2/RELEASE_{build}"
    uname = types.SimpleNamespace(version=version, machine="x86_64")  # as under Rosetta
    monkeypatch.setattr(files.machine(), "platform", "darwin")
    monkeypatch.setattr(os, "uname", lambda: uname, raising=False)
    assert lazyaccel.probe("mps").state == state
    assert len(lazyaccel.devices("mps")) == (state == "available")


MTIA_TORCH = {
    "torch/__init__.py": "from . import mtia",
    "torch/version.py": "cuda = '12.8'",
    "torch/mtia.py": "_initialized = False\ndef device_count():\n assert _initialized\n return 2",
    "mtia/__init__.py": "",
}


def test_pytorch_144152_mtia_beside_cuda_is_unknown_until_torch_starts_it(machine, install):
    machine.nvidia(1)
    install(MTIA_TORCH)
    code = """
        import lazyaccel, torch
        def look():
            state, count = lazyaccel.probe("mtia").state, lazyaccel.device_count("mtia")
            return [lazyaccel.current(package="torch"), state, count, lazyaccel.is_fork_safe()]
        before = look()
        torch.mtia._initialized = True
        show([before, look()])
    """
    assert shown(code) == [["cuda", "unknown", 0, True], ["mtia", "available", 2, False]]


def test_the_real_torchs_flags_exist_and_are_no_hazard(torch):
    code = """
        import lazyaccel, torch
        process = lazyaccel.Process()
        found = [process.flag(f"torch.{name}", "_initialized") for name in ("mtia", "xpu", "cuda")]
        show([found, process.flag("torch._C", "_mtia_isInBadFork")(), lazyaccel.fork_hazards()])
    """
    assert shown(code) == [[False] * 3, False, []]


@pytest.fixture(scope="session")
def empty_library(tmp_path_factory):
    return native.library(tmp_path_factory.mktemp("stand-in") / "empty.so", "void f() {}")


@pytest.mark.parametrize(
    ("backend", "library", "node"),
    [
        ("tpu", "libtpu.so", "dev/vfio/1"),
        ("hpu", "libSynapse.so", "dev/accel/accel1"),
        ("neuron", "libnrt.so.1", "dev/neuron1"),
        ("npu", "libascendcl.so", "dev/davinci1"),
        ("mlu", "libcndrv.so", "dev/cambricon_dev1"),
        ("musa", "libmusa.so.1", "dev/mtgpu.1"),
    ],
)
def test_init_waits_for_the_framework(machine, tmp_path, empty_library, backend, library, node):
    LAY_OUT[backend](machine).write("dev/vfio/96")
    path = shutil.copy(empty_library, tmp_path / library)
    done = run(
        program("framework_starts"),
        backend,
        path,
        f"/{node}",
        under=really_on(machine, "dev", "sys"),
    )
    assert json.loads(done.stdout) == [[True, [], True], [1], [[backend, True]], True, True]


def test_weak_signs_cannot_tell(machine, tmp_path, empty_library):
    ascends(machine)
    paths = [shutil.copy(empty_library, tmp_path / n) for n in ("libascend_hal.so", "AGXMetalG13X")]
    code = f"""
        import ctypes, lazyaccel, types
        list(map(ctypes.CDLL, {list(map(str, paths))}))
        manager = open({str(machine.root / "dev/davinci_manager")!r})
        weak = [(each.backend, each.certain) for each in lazyaccel.fork_hazards()]
        sys.modules["mlx.core"] = types.ModuleType("mlx.core")
        show([weak, lazyaccel.is_initialized("mps")])
    """
    assert shown(code) == [[["npu", False], ["mps", False]], True]


@needs.posix
@pytest.mark.parametrize(
    ("backend", "module", "extension", "function"),
    [
        ("mlu", "torch_mlu.mlu", "torch_mlu._MLUC", "_mlu_isInBadFork"),
        ("musa", "torch_musa.core._lazy_init", "torch_musa._MUSAC", "_musa_isInBadFork"),
    ],
)
def test_a_bridges_flags(backend, module, extension, function):
    code = f"""
        import lazyaccel, types
        for name in ("torch_{backend}", {module!r}, {extension!r}):
            sys.modules[name] = types.ModuleType(name)
        def bad():
            sys.modules[{extension!r}].{function} = lambda: True
            return lazyaccel.in_bad_fork({backend!r})
        before = [lazyaccel.is_fork_safe(), forked(bad)]
        sys.modules[{module!r}]._initialized = True
        show([*before, lazyaccel.is_initialized({backend!r})])
    """
    assert shown(code) == [True, True, True]


def test_torch_npus_bad_fork_flag_is_a_boolean(tmp_path, empty_library):
    code = f"""
        import ctypes, lazyaccel, types
        ctypes.CDLL({str(shutil.copy(empty_library, tmp_path / "libascendcl.so"))!r})
        npu = sys.modules["torch_npu.npu"] = types.ModuleType("torch_npu.npu")
        def with_flag(value):
            npu._is_internal_in_bad_fork = value
            return lazyaccel.in_bad_fork("npu")
        show([with_flag(False), with_flag(True)])
    """
    assert shown(code) == [False, True]
