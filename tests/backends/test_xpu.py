import pytest

import lazyaccel
from lazyaccel._backends import registry
from support.running import shown
from support.vendors import (
    A770,
    B580,
    COMET_LAKE,
    INTEGRATED,
    MAX_1550,
    METEOR_LAKE,
    address,
    intel,
    narrow,
    set_all,
    shown_numbers,
)

MASK, SELECTOR = "ZE_AFFINITY_MASK", "ONEAPI_DEVICE_SELECTOR"
HIERARCHY = "ZE_FLAT_DEVICE_HIERARCHY"


def addresses():
    return [device.pci_address for device in lazyaccel.devices("xpu")]


def test_discrete_hides_integrated_until_it_is_masked(machine, monkeypatch):
    intel(machine, METEOR_LAKE, A770)
    assert addresses() == [address(1)]
    assert not registry.get("xpu").tools().is_integrated()
    monkeypatch.setenv(MASK, "1")
    assert addresses() == [INTEGRATED]
    monkeypatch.setenv("ZE_ENABLE_PCI_ID_DEVICE_ORDER", "1")
    assert addresses() == [address(1)]


def test_only_the_newest_discrete_family_is_listed(machine):
    intel(machine, A770, B580, B580, driver="xe")
    assert addresses() == [address(1), address(2)]
    assert lazyaccel.devices("xpu")[0].arch == "bmg"


def test_an_integrated_gpu_alone_counts(machine):
    intel(machine, METEOR_LAKE, tiles=2)  # Its second GT is the media engine.
    assert addresses() == [INTEGRATED]
    assert registry.get("xpu").tools().is_integrated()


def test_an_old_integrated_gpu_is_not_an_xpu(machine):
    intel(machine, COMET_LAKE)
    found = lazyaccel.probe("xpu")
    assert (found.state, "too old" in found.reason) == ("absent", True)


def test_a_model_newer_than_the_table_counts_on_xe(machine):
    intel(machine, 0xEEEE, driver="xe")
    assert [device.arch for device in lazyaccel.devices("xpu")] == [None]


def test_a_card_without_a_driver(machine):
    machine.pci(address(0), 0x8086, B580, 0x030000)
    assert lazyaccel.probe("xpu").state == "no-driver"


@pytest.mark.parametrize(("denied", "state", "count"), [(1, "available", 1), (2, "denied", 0)])
def test_a_node_that_cannot_be_opened_is_skipped(machine, denied, state, count):
    intel(machine, A770, A770).deny(*(f"dev/dri/renderD{128 + n}" for n in range(denied)))
    code = "import lazyaccel as a; show([a.probe('xpu').state, a.device_count('xpu')])"
    assert shown(code) == [state, count]


@pytest.mark.parametrize("driver", ["i915", "xe"])
@pytest.mark.parametrize(
    ("variables", "cards"),
    [
        ({}, [0, 0, 1, 1]),
        ({HIERARCHY: "COMBINED", MASK: "1,2"}, [0, 1]),
        ({HIERARCHY: "composite"}, [0, 0, 1, 1]),
        ({MASK: "0.1"}, []),
        ({HIERARCHY: "COMPOSITE"}, [0, 1]),
        ({HIERARCHY: "COMPOSITE", MASK: "1.0,1.1"}, [1]),
        ({HIERARCHY: "COMPOSITE", MASK: "0.2,2"}, []),
    ],
)
def test_tiles(machine, monkeypatch, driver, variables, cards):
    intel(machine, MAX_1550, MAX_1550, driver=driver, tiles=2)
    set_all(monkeypatch, variables)
    assert addresses() == list(map(address, cards))


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({MASK: ""}, [0, 1, 2]),
        ({MASK: "default"}, [0, 1, 2]),
        ({MASK: "2,0,2"}, [0, 2]),
        ({MASK: "5,0x1"}, [1]),
        ({MASK: "1.0"}, [1]),
        ({MASK: "-1"}, "masked"),
        ({MASK: "0,all"}, "masked"),
        ({SELECTOR: "level_zero:2,0"}, [0, 2]),
        ({SELECTOR: "LEVEL_ZERO:GPU;opencl:cpu"}, [0, 1, 2]),
        ({SELECTOR: "*:*;!level_zero:1"}, [0, 2]),
        ({SELECTOR: "!*:0"}, [1, 2]),
        ({SELECTOR: "!opencl:*"}, [0, 1, 2]),
        ({SELECTOR: "opencl:*"}, "masked"),
        ({SELECTOR: "level_zero:cpu"}, "masked"),
        ({SELECTOR: "0"}, "masked"),
        ({SELECTOR: "!*:0;*:*"}, "masked"),
        ({SELECTOR: ""}, "unknown"),
        ({SELECTOR: "level_zero:0.*"}, "unknown"),
        ({"SYCL_DEVICE_ALLOWLIST": "BackendName:opencl"}, "unknown"),
        ({MASK: "1,2", SELECTOR: "level_zero:1"}, [2]),
        ({MASK: "1", SELECTOR: "level_zero:1"}, "masked"),
    ],
)
def test_masks(machine, monkeypatch, variables, expected):
    intel(machine, A770, A770, A770)
    set_all(monkeypatch, variables)
    if isinstance(expected, list):
        assert shown_numbers("xpu") == expected
    else:
        found = lazyaccel.probe("xpu")
        assert (found.state, shown_numbers("xpu")) == (expected, [])
        assert all(f"{name}={value!r}" in found.reason for name, value in variables.items())


@pytest.mark.parametrize(
    ("parent", "expected"),
    [
        ({}, {MASK: "1"}),
        ({MASK: "3,1"}, {MASK: "3"}),
        ({HIERARCHY: "COMPOSITE", MASK: "0.0,1.1"}, {MASK: "1.1"}),
        ({SELECTOR: "level_zero:gpu"}, {MASK: "1"}),
        ({SELECTOR: "*:0,2;opencl:cpu"}, {MASK: "2", SELECTOR: "level_zero:gpu;opencl:cpu"}),
        ({MASK: "1,2,3", SELECTOR: "!*:0"}, {MASK: "3", SELECTOR: "level_zero:gpu"}),
    ],
)
def test_restricting(machine, monkeypatch, parent, expected):
    intel(machine, MAX_1550, MAX_1550, tiles=2)
    set_all(monkeypatch, parent)
    assert narrow("xpu", [1], monkeypatch) == expected


@pytest.fixture
def stand_in_driver(stand_in_driver_folder, machine, monkeypatch):
    """The real loader finds support/level_zero.c as Intel's driver."""
    intel(machine, A770, METEOR_LAKE)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(stand_in_driver_folder), prepend=":")


LOAD = "import ctypes; loader = ctypes.CDLL('libze_loader.so.1')"


def test_the_real_loader_without_a_driver(real_loader):
    code = """
        import lazyaccel
        safe = lazyaccel.is_fork_safe()
        try:
            lazyaccel.init("xpu")
        except lazyaccel.InitError as error:
            show([safe, str(error), lazyaccel.is_fork_safe(), lazyaccel.is_initialized()])
    """
    was_safe, error, is_safe, initialized = shown(LOAD, code)
    assert (was_safe, is_safe, initialized) == (True, False, False)
    assert "zeInit failed with 0x78000001" in error


def test_init_starts_the_driver_through_the_real_loader(stand_in_driver):
    code = """
        import lazyaccel
        from lazyaccel._backends import registry
        ran, xpu = [], registry.get("xpu")
        lazyaccel.on_init("xpu", lambda: ran.append(xpu.signs(lazyaccel.Process()).stage))
        lazyaccel.init("xpu")
        listed = xpu.tools().list_devices()
        os.environ["ONEAPI_DEVICE_SELECTOR"] = "level_zero:1"
        show([ran, listed, xpu.tools().list_devices()])
    """
    assert shown(code) == [
        ["started"],
        [{"name": "Intel Arc A770", "uuid": None, "pci_address": address(0)}],
        [{"name": "Intel Arc Graphics", "uuid": None, "pci_address": INTEGRATED}],
    ]


@pytest.mark.parametrize("first", ["import lazyaccel", ""], ids=["fork seen", "fork unseen"])
def test_the_verdict_matches_what_a_child_can_do(stand_in_driver, first):
    code = """
        def use():
            from lazyaccel import in_bad_fork; from lazyaccel._backends import registry
            bad = in_bad_fork("xpu")
            try:
                return [bad, registry.get("xpu").tools().use_runtime()]
            except RuntimeError:
                return [bad, False]
        before = forked(use)
        loader.zeInit(0)
        show([before, forked(use)])
    """
    assert shown(first, LOAD, code) == [[False, True], [True, False]]


def test_a_parent_that_only_draws_does_not_poison_its_child(stand_in_driver):
    code = """
        drawing = open(os.environ["LAZYACCEL_ROOT"] + "/dev/dri/renderD128")
        def start():
            loader.zeInit(0)
            import lazyaccel
            return [lazyaccel.in_bad_fork(), lazyaccel.is_initialized("xpu")]
        show(forked(start))
    """
    assert shown(LOAD, code) == [False, True]


def test_a_render_node_alone_is_no_sign_and_the_driver_alone_cannot_tell(stand_in_driver):
    code = """
        import ctypes, lazyaccel
        with open(os.environ["LAZYACCEL_ROOT"] + "/dev/dri/renderD128"):
            drawing = lazyaccel.fork_hazards()
        ctypes.CDLL("libze_intel_gpu.so.1")
        show([drawing, [(each.backend, each.certain) for each in lazyaccel.fork_hazards()]])
    """
    assert shown(code) == [[], [["xpu", False]]]


@pytest.mark.slow
def test_doctor_finds_that_the_real_loader_has_no_driver(stand_in_driver, install):
    install({"torch/__init__.py": "", "torch/version.py": "xpu = '20250101'"})
    code = """
        from lazyaccel._tools.doctor import findings
        show([each.problem for each in findings() if each.code == "library-missing"])
    """
    assert shown(code) == []
    (problem,) = shown(code, env={"LD_LIBRARY_PATH": ""})
    assert "libze_intel_gpu.so.1" in problem
