import ctypes.util
import os

import pytest

import lazyaccel
from lazyaccel._backends import registry
from support import gpu_model
from support.running import shown
from support.vendors import KFD_NODES, address, amd, amd_uuid, narrow, set_all, shown_numbers

ROCR, HIP, CUDA = "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"
PROBE = "import lazyaccel; show([lazyaccel.probe('rocm'), lazyaccel.device_count('rocm')])"
ROCM_TORCH = {"torch/__init__.py": "", "torch/version.py": "cuda = None\nhip = '6.4.1'\n"}


def test_devices_are_described_from_files(machine):
    amd(machine, 2).write("usr/share/libdrm/amdgpu.ids", "1.0.0\n740F,\t02,\tAMD Instinct MI210\n")
    assert lazyaccel.devices("rocm")[1] == lazyaccel.Device(
        *("rocm", 1, "gpu", "AMD Instinct MI210", amd_uuid(1), address(1), "gfx90a", None, 2**36),
        *(1, 1, None, False, 104, ("float16", "bfloat16"), "1", "1002:740f"),
    )
    assert (lazyaccel.device_type("rocm"), lazyaccel.dist_backend("rocm")) == ("cuda", "nccl")


def test_peers_are_the_other_cards_of_a_hive_whatever_the_mask(machine, monkeypatch):
    amd(machine, 6, partitions=2)
    for node in range(12):
        path, hive = f"{KFD_NODES}/{node + 1}/properties", (7, 9, 7, 9, 7, 0)[node // 2]
        machine.write(path, f"{machine.read(path)}hive_id {hive}\n")
    monkeypatch.setenv(HIP, "5,2,10")
    found = [device.peers for device in lazyaccel.devices("rocm")]
    assert found == [(address(0), address(4)), (address(3),), ()]


def test_partitions_count_in_numeric_order_and_keep_their_cards_address(machine):
    amd(machine, 3, partitions=4).pci("0000:80:00.1", 0x1002, 0xAB28, 0x040300)
    machine.write("dev/dri/renderD200")
    found = [device.pci_address for device in lazyaccel.devices("rocm")]
    assert found == [address(gpu) for gpu in range(3) for _ in range(4)]


def test_a_container_numbers_only_its_own_gpus(machine, monkeypatch):
    amd(machine).remove("dev/dri/renderD128", "dev/dri/renderD130")
    monkeypatch.setenv(ROCR, "1")
    assert [device.pci_address for device in lazyaccel.devices("rocm")] == [address(3)]


def test_a_container_without_kfd_is_denied(machine):
    amd(machine).remove("dev/kfd")
    machine.write(".dockerenv")
    found = lazyaccel.probe("rocm")
    assert (found.state, found.reason) == ("denied", "this container was started without /dev/kfd")


@pytest.mark.parametrize(
    ("denied", "count", "words"),
    [
        (["dev/kfd"], 0, "render group"),
        (["dev/dri/renderD129"], 0, "renderD129"),  # EACCES fails the start, not one GPU
        ([f"{KFD_NODES}/1/gpu_id", "dev/dri/renderD128"], 1, "1 device"),  # as a cgroup does
        ([f"{KFD_NODES}/1/gpu_id", f"{KFD_NODES}/2/gpu_id"], 0, "cgroup"),
    ],
)
def test_permissions(machine, denied, count, words):
    amd(machine, 2).deny(*denied)
    probe, found = shown(PROBE)
    assert (probe["state"], found) == ("available" if count else "denied", count)
    assert words in probe["reason"]


@pytest.mark.parametrize(
    ("pci_class", "driver", "state"),
    [
        (0x120000, None, "no-driver"),
        (0x030000, "vfio-pci", "no-driver"),
        (0x030000, "amdgpu", "no-driver"),
        (0x030000, "radeon", "absent"),
        (0x040300, "snd_hda_intel", "absent"),
    ],
)
def test_hardware_without_a_compute_node(machine, pci_class, driver, state):
    machine.pci(address(0), 0x1002, 0x74A1, pci_class, driver)
    assert lazyaccel.probe("rocm").state == state


def test_an_apu_is_integrated_with_or_without_its_driver(machine):
    rocm = registry.get("rocm")
    machine.pci(address(0), 0x1002, 0x150E, 0x038000)
    assert not rocm.tools().is_integrated()
    machine.pci("0000:80:00.3", 0x1022, 0x151E, 0x0C0330)
    lazyaccel.refresh()
    assert rocm.tools().is_integrated()
    for version, expected in ((110500, True), (110000, False)):
        machine.write(f"{KFD_NODES}/1/properties", f"simd_count 8\ngfx_target_version {version}\n")
        assert rocm.tools().is_integrated() is expected


def test_the_arch_can_be_overridden(machine, monkeypatch):
    amd(machine, 2)
    set_all(monkeypatch, {"HSA_OVERRIDE_GFX_VERSION": "10.3.0"})
    set_all(monkeypatch, {"HSA_OVERRIDE_GFX_VERSION_2": "9.0.12"})
    assert [device.arch for device in lazyaccel.devices("rocm")] == ["gfx1030", "gfx90c"]
    monkeypatch.setenv("HSA_OVERRIDE_GFX_VERSION", "gfx1030")
    assert lazyaccel.probe("rocm").state == "broken"
    assert "HSA_OVERRIDE_GFX_VERSION='gfx1030'" in lazyaccel.probe("rocm").reason


def test_one_nodes_override_is_noticed_after_the_first_question(machine, monkeypatch):
    amd(machine, 2)
    for node, archs in ((2, ["gfx90a", "gfx908"]), (1, ["gfx908", "gfx90a"])):
        assert [device.arch for device in lazyaccel.devices("rocm")] == ["gfx90a", "gfx90a"]
        assert lazyaccel.device_count("rocm") == 2
        monkeypatch.setenv(f"HSA_OVERRIDE_GFX_VERSION_{node}", "9.0.8")
        assert [device.arch for device in lazyaccel.devices("rocm")] == archs
        monkeypatch.setenv(f"HSA_OVERRIDE_GFX_VERSION_{node}", "malformed")
        assert lazyaccel.device_count("rocm") == 0
        monkeypatch.delenv(f"HSA_OVERRIDE_GFX_VERSION_{node}")


@pytest.mark.parametrize("lost", ["dev/dri/renderD128", f"{KFD_NODES}/1/gpu_id"])
def test_an_overrides_number_counts_the_nodes_that_are_left(machine, lost):
    amd(machine, 3)
    (machine.remove if lost.startswith("dev") else machine.deny)(lost)
    code = "import lazyaccel; show([device.arch for device in lazyaccel.devices('rocm')])"
    assert shown(code, env={"HSA_OVERRIDE_GFX_VERSION_2": "9.0.8"}) == ["gfx90a", "gfx908"]


@pytest.mark.parametrize(
    ("mask", "as_rocr", "as_hip"),
    [
        ("", [], []),
        ("-1", [], []),
        ("2,0", [2, 0], [2, 0]),
        ("0,0,1", [0], [0, 1]),
        ("0, 1", [0, 1], [0]),
        ("01", [1], []),
        ("0x2,+1", [2, 1], []),
        ("1,08", [1], [1]),
        ("0x", [], []),
        (str(2**32 + 1), [1], []),
        ("1,9,2", [1], [1]),
        ("0,1,", [0, 1], [0, 1]),
        ("0,,1", [], [0]),
        ("0,1,2,3,,9", [0, 1, 2, 3], [0, 1, 2, 3]),
        ('"1,2"', [], [1, 2]),
        (f"{amd_uuid(2)},0", [2, 0], [2, 0]),
        ("gpu-ABC3", [3], []),
        ("GPU-abc", [], [0]),
        pytest.param("9" * 5000, [], [], id="very long"),
    ],
)
def test_mask_grammars(machine, monkeypatch, mask, as_rocr, as_hip):
    amd(machine)
    for variable, expected in ((ROCR, as_rocr), (HIP, as_hip), (CUDA, as_hip)):
        monkeypatch.setenv(variable, mask)
        assert shown_numbers("rocm") == expected
        found = lazyaccel.probe("rocm")
        assert found.state == ("available" if expected else "masked")
        assert f"{variable}={mask!r}" in found.reason
        monkeypatch.delenv(variable)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({ROCR: "2,3", HIP: "1"}, [3]),
        ({ROCR: "2,3", CUDA: "1,0"}, [3, 2]),
        ({HIP: "1", CUDA: "2"}, [1]),
        ({HIP: "", CUDA: "2"}, []),
        ({ROCR: "", HIP: "0"}, []),
        ({"GPU_DEVICE_ORDINAL": "0"}, [0, 1, 2, 3]),
    ],
)
def test_masks_stack(machine, monkeypatch, variables, expected):
    amd(machine)
    set_all(monkeypatch, variables)
    assert shown_numbers("rocm") == expected


def test_a_mask_that_is_cut_short_says_so(machine, monkeypatch):
    amd(machine)
    monkeypatch.setenv(HIP, "1,9,2")
    assert f"{HIP}='1,9,2' is cut short: '9'" in lazyaccel.probe("rocm").reason


@pytest.mark.parametrize(
    ("parent", "expected"),
    [
        ({}, {HIP: "1"}),
        ({ROCR: "3, 0x2"}, {ROCR: "0x2"}),
        ({ROCR: f"{amd_uuid(3)},{amd_uuid(0)}"}, {ROCR: amd_uuid(0)}),
        ({ROCR: "1,2,3", HIP: "2,0"}, {HIP: "0"}),
        ({ROCR: "2,3", CUDA: "0,1"}, {HIP: "1", CUDA: "1"}),
        ({CUDA: "2,3"}, {CUDA: "3"}),
        ({HIP: "2,2,3"}, {HIP: "3"}),
        ({HIP: '"2,3"'}, {HIP: "3"}),
        ({HIP: "2,3", CUDA: "2,3"}, {HIP: "3", CUDA: "3"}),
        ({HIP: "2,3", CUDA: "0"}, {HIP: "3"}),
    ],
)
def test_restricting_narrows_the_innermost_mask(machine, monkeypatch, parent, expected):
    amd(machine)
    set_all(monkeypatch, parent)
    assert narrow("rocm", [1], monkeypatch) == expected


def test_swarmui_565_both_masks_set_to_one_leave_nothing(machine, monkeypatch):
    amd(machine, 2)
    set_all(monkeypatch, {ROCR: "1", HIP: "1"})
    found = lazyaccel.probe("rocm")
    assert found.state == "masked"
    assert f"{HIP}='1' hides every device" in found.reason
    assert f"{ROCR}='1'" in found.reason
    set_all(monkeypatch, {ROCR: "0", HIP: "0"})  # Ray 53737
    assert lazyaccel.device_count("rocm") == 1


def test_lemonade_1863_a_rocm_build_beside_an_nvidia_gpu(machine, install, monkeypatch):
    amd(machine.nvidia(1), 1)
    install(ROCM_TORCH)
    assert lazyaccel.is_available("cuda")
    assert lazyaccel.current(package="torch") == "rocm"
    assert lazyaccel.current(among=["cuda", "rocm"]) == "cuda"
    monkeypatch.setenv("LAZYACCEL_BACKEND", "cuda")
    assert lazyaccel.current(package="torch") == "cuda"


@pytest.fixture
def real_hsa():
    if not ctypes.util.find_library("hsa-runtime64") or os.path.exists("/dev/kfd"):
        pytest.skip("needs Debian's libhsa-runtime64-1, and no AMD GPU")


LOAD = "import ctypes; hsa = ctypes.CDLL('libhsa-runtime64.so.1')"


def test_vllm_33938_the_arch_is_read_before_the_mask_is_set(machine, real_hsa):
    amd(machine, version=90402)
    code = """
        import lazyaccel
        arch = lazyaccel.devices("rocm")[0].arch
        os.environ["HIP_VISIBLE_DEVICES"] = "2"
        state = hsa.hsa_system_get_info(0, ctypes.byref(ctypes.c_uint16()))
        show([arch, lazyaccel.device_count("rocm"), lazyaccel.fork_hazards(), state])
    """
    assert shown(LOAD, code) == ["gfx942", 1, [], 0x100B]


def test_looking_loads_no_runtime(real_hsa):
    code = """
        import lazyaccel
        show([lazyaccel.is_fork_safe(), "libhsa" in open("/proc/self/maps").read()])
    """
    assert shown(code) == [True, False]


def test_the_real_runtimes_failed_start(real_hsa):
    error, hazards, initialized, in_child = shown("""
        import lazyaccel
        try:
            lazyaccel.init("rocm")
        except lazyaccel.InitError as error:
            child = forked(lambda: lazyaccel.in_bad_fork("rocm"))
            hazards = [(each.backend, each.certain) for each in lazyaccel.fork_hazards()]
            show([str(error), hazards, lazyaccel.is_initialized(), child])
    """)
    assert "hsa_init failed with HSA_STATUS_ERROR_OUT_OF_RESOURCES (0x1008)" in error
    assert hazards == [["rocm", True]]
    assert (initialized, in_child) == (False, True)


def test_the_real_runtime_beside_an_open_kfd_cannot_tell(real_hsa, machine):
    amd(machine)
    code = """
        import lazyaccel
        node = open(os.environ["LAZYACCEL_ROOT"] + "/dev/kfd")
        show([(each.backend, each.certain) for each in lazyaccel.fork_hazards()])
    """
    assert shown(LOAD, code) == [["rocm", False]]


USE = """
    def use():
        from lazyaccel import in_bad_fork; from lazyaccel._backends import registry
        bad = in_bad_fork("rocm")
        try:
            return [bad, registry.get("rocm").tools().use_runtime()]
        except RuntimeError:
            return [bad, False]
"""


@pytest.mark.parametrize("first", ["import lazyaccel", ""], ids=["fork seen", "fork unseen"])
def test_the_verdict_matches_what_a_child_can_do(on_gpu, first):
    on_gpu("MI210", "MI210")
    code = """
        before = forked(use)
        hsa.hsa_init()
        after = forked(use)
        import lazyaccel
        show([before, after, lazyaccel.is_initialized("rocm"), lazyaccel.is_fork_safe()])
    """
    assert shown(first, LOAD, USE, code) == [[False, True], [True, False], True, False]


def test_init_starts_the_copy_that_torch_bundles(on_gpu, install):
    on_gpu("MI210")
    library = (gpu_model.HIP / "libhsa-runtime64.so.1").read_bytes()
    site = install({**ROCM_TORCH, "torch/lib/libhsa-runtime64.so": library})
    code = """
        import lazyaccel
        ran = []
        lazyaccel.on_init("rocm", lambda: ran.append(1))
        lazyaccel.init("rocm")
        show([ran, lazyaccel.Process().libraries("libhsa-runtime")])
    """
    assert shown(code) == [[1], [str(site / "torch/lib/libhsa-runtime64.so")]]


@pytest.mark.parametrize(("mask", "expected"), [({}, [0, 1]), ({HIP: "1"}, [1])])
def test_the_runtimes_own_list(on_gpu, mask, expected):
    on_gpu("MI210", "MI210")
    code = (
        "from lazyaccel._backends import registry; "
        "show(registry.get('rocm').tools().list_devices())"
    )
    assert [(each["uuid"], each["pci_address"]) for each in shown(code, env=mask)] == [
        (gpu_model.amd_uuid(n), gpu_model.pci_address(n)) for n in expected
    ]
