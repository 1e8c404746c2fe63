import json
import os
import re
import subprocess

import pytest

import lazyaccel
from lazyaccel._tools import doctor
from lazyaccel.testing import simulate
from support import needs
from support.running import HOME, shown

COUNTED = ["cuda", "rocm", "xpu", "hpu", "npu", "neuron", "tpu", "mps", "mlu", "musa", "opencl"]
GIB = 1 << 30


@pytest.fixture
def no_children(monkeypatch):
    started = []
    monkeypatch.setattr(subprocess, "Popen", lambda *args, **options: started.append(args))
    yield
    assert started == []


def counts():
    found = {name: lazyaccel.device_count(name) for name in lazyaccel.backends()}
    return {name: count for name, count in found.items() if count}


def test_every_backend_with_files_has_a_keyword():
    assert {*COUNTED, "mtia"} == set(lazyaccel.backends())


@pytest.mark.usefixtures("no_children")
@pytest.mark.parametrize(
    ("backend", "count"),
    [("mps", 1), *((name, n) for name in COUNTED for n in (2, 300) if name != "mps")],
)
def test_a_count_gives_a_healthy_machine_of_that_backend_alone(backend, count):
    with simulate(**{backend: count}, built=[backend]):
        assert counts() == {backend: count}
        assert lazyaccel.current() == backend
        assert [device.index for device in lazyaccel.devices()] == list(range(count))
        assert doctor.findings() == ()


@pytest.mark.usefixtures("no_children")
@pytest.mark.parametrize(
    ("backend", "arch", "memory"), [("cuda", "sm_90", 80 * GIB), ("rocm", "gfx942", 192 * GIB)]
)
def test_devices_have_details(backend, arch, memory):
    with simulate(**{backend: 4}):
        found = lazyaccel.devices(backend)
    assert {(device.arch, device.memory) for device in found} == {(arch, memory)}
    assert [device.numa_node for device in found] == [0, 0, 1, 1]
    for field in ("uuid", "pci_address"):
        assert len({getattr(device, field) for device in found} - {None}) == 4
    assert all(device.name for device in found)


def test_backends_share_a_machine():
    wanted = {name: 2 * number + 2 for number, name in enumerate(COUNTED) if name != "mps"}
    with simulate(**wanted):
        assert counts() == wanted


def test_the_host_does_not_show_through(machine, monkeypatch):
    machine.nvidia(2)
    for name in ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK"):
        monkeypatch.setenv(name, "0")
    monkeypatch.setenv("LAZYACCEL_BACKEND", "cpu")
    monkeypatch.setenv("HSA_OVERRIDE_GFX_VERSION_2", "10.3.0")
    with simulate():
        assert counts() == {}
    with simulate(cuda=4, rocm=3, xpu=2, built=["rocm"]):
        assert counts() == {"cuda": 4, "rocm": 3, "xpu": 2}
        assert {device.arch for device in lazyaccel.devices()} == {"gfx942"}
    assert lazyaccel.device_count("cuda") == 1


def test_masks_work_inside():
    with simulate(cuda=8, env={"CUDA_VISIBLE_DEVICES": "6,2,9,1"}):
        everything = lazyaccel.devices("cuda", visible=False)
        assert [device.index for device in everything] == [None, None, 1, *[None] * 3, 0, None]
        os.environ["CUDA_VISIBLE_DEVICES"] = everything[3].uuid[:12]
        assert [device.uuid for device in lazyaccel.devices("cuda")] == [everything[3].uuid]


def test_everything_is_restored_after_an_exception(monkeypatch):
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "5")
    before, roots = dict(os.environ), []

    def fail():
        with simulate(tpu=4, built=["tpu"], env={"MINE": "1"}):
            roots.append(os.environ["LAZYACCEL_ROOT"])
            lazyaccel.pin(2)
            assert os.environ["TPU_VISIBLE_CHIPS"] == "2"
            os.environ["ZE_AFFINITY_MASK"] = "1"
            raise KeyError

    with pytest.raises(KeyError):
        fail()
    assert dict(os.environ) == before
    assert not os.path.exists(roots[0])


def test_blocks_nest():
    with simulate(cuda=8, built=["cuda"], env={"CUDA_VISIBLE_DEVICES": "0,1"}):
        assert (lazyaccel.current(), counts()) == ("cuda", {"cuda": 2})
        with simulate(rocm=4, built=["rocm"]):
            assert (lazyaccel.current(), counts()) == ("rocm", {"rocm": 4})
        assert (lazyaccel.current(), counts()) == ("cuda", {"cuda": 2})


def test_it_reaches_a_child_process():
    with simulate(rocm=3, built={"jax": ["rocm"]}):
        got = shown("import lazyaccel as l; show([l.current(package='jax'), l.devices()[2].arch])")
    assert got == ["rocm", "gfx942"]


@needs.posix
def test_a_forked_child_that_leaves_the_block_leaves_the_machine_to_its_parent():
    got = shown("""
        import lazyaccel
        from lazyaccel.testing import simulate
        block = simulate(cuda=2)
        with block:
            forked(lambda: block.__exit__(None, None, None))
            show(lazyaccel.device_count("cuda"))
    """)
    assert got == 2


def test_without_built_the_installed_packages_count(install):
    install({"torch/__init__.py": "", "torch/version.py": "cuda = None\nhip = '6.4'\n"})
    with simulate(cuda=1, rocm=1):
        assert lazyaccel.current(package="torch") == "rocm"
    with simulate(cuda=1, rocm=1, built=[]):
        assert lazyaccel.current() is None
    assert lazyaccel.is_built("rocm", "torch")


@pytest.mark.parametrize(
    ("built", "by_torch", "by_any"),
    [
        (["cuda"], "cuda", "cuda"),
        (["rocm"], None, None),
        ({"jax": ["cuda"], "torch": []}, None, "cuda"),
        ({"torch": {"cuda": "13.0"}}, "cuda", "cuda"),
        ({"torch": {"cuda": "99.0"}}, None, None),
    ],
)
def test_built(built, by_torch, by_any):
    with simulate(cuda=1, built=built):
        assert (lazyaccel.current(package="torch"), lazyaccel.current()) == (by_torch, by_any)


def test_a_cpu_only_framework_counts_as_installed():
    with simulate(cuda=1, built={"torch": []}):
        assert [finding.code for finding in doctor.findings()] == ["not-built"]


def test_built_covers_a_third_partys_backend():
    got = shown("""
        import lazyaccel
        from lazyaccel.testing import simulate
        class Acme(lazyaccel.Backend):
            name, packages = "acme", {"torch": "torch_acme"}
            def scan(self, details):
                return lazyaccel.Inventory("absent", "none")
        lazyaccel.register(Acme())
        with simulate(built=["acme"]):
            inside = lazyaccel.is_built("acme", "torch")
        show([inside, lazyaccel.is_built("acme", "torch")])
    """)
    assert got == [True, False]


def test_a_snapshot_as_a_path_or_as_json(tmp_path):
    page = (HOME / "docs/snapshots.md").read_text()
    (tmp_path / "by-hand.json").write_text(text := re.search("```json\n(.*?)```", page, re.S)[1])
    parsed = json.loads(text)
    for snapshot in (tmp_path / "by-hand.json", str(tmp_path / "by-hand.json"), parsed):
        with simulate(snapshot):
            assert (lazyaccel.current(package="torch"), counts()) == ("cuda", {"cuda": 1})
        with simulate(snapshot, built=["rocm"]):
            assert lazyaccel.current() is None
    assert parsed == json.loads(text)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"gpu": 1}, "cannot simulate 'gpu': choose from cuda, rocm"),
        ({"mtia": 1}, "cannot simulate 'mtia'"),
        ({"cuda": -1}, "1024 or a list of models, not -1"),
        ({"cuda": "8"}, "cuda must be a count"),
        ({"cuda": 10**9}, "cuda must be a count"),
        ({"neuron": 3}, "3 must be even"),
        ({"mps": 2}, "a Mac has one"),
        ({"snapshot": {"files": {}}, "cuda": 1}, "not both"),
        ({"snapshot": 8}, r"as in simulate\(cuda=8\)"),
        ({"built": "cuda"}, r"write \['cuda'\]"),
        ({"built": ["gpu"]}, "unknown backend 'gpu'"),
        ({"built": {"numpy": []}}, "unknown package 'numpy'"),
        ({"built": {"cupy": ["xpu"]}}, "cupy has no build for xpu"),
        ({"built": {"torch": {"cuda": 13}}}, "version is text"),
        ({"env": {"CUDA_VISIBLE_DEVICES": 0}}, "CUDA_VISIBLE_DEVICES must be text"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(arguments, message):
    before = dict(os.environ)
    with pytest.raises(ValueError, match=message), simulate(**arguments):
        pass
    assert dict(os.environ) == before


def test_blocks_that_overlap_restore_the_hosts_mask(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    before, first, second = dict(os.environ), simulate(cuda=1), simulate(cuda=2)
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    assert lazyaccel.device_count("cuda") == 2
    second.__exit__(None, None, None)
    assert dict(os.environ) == before


def test_checking_an_import_changes_no_variable_of_the_callers():
    code = """
        from lazyaccel.testing import assert_import_clean
        changed = []
        sys.addaudithook(lambda event, _: event.endswith("env") and changed.append(event))
        try:
            assert_import_clean("json")
        except AssertionError:  # Only Linux can be watched.
            pass
        show(changed)
    """
    assert shown(code, env={"CUDA_VISIBLE_DEVICES": "7"}) == []


def test_a_list_of_models():
    with simulate(cuda=["T4", "H100", "L4"], rocm=["RX 7900 XTX", "MI355X"], xpu=["Max 1550"]):
        nvidia = [(d.arch, d.physical_index, d.mask_id) for d in lazyaccel.devices("cuda")]
        assert nvidia == [("sm_90", 1, "0"), ("sm_89", 2, "1"), ("sm_75", 0, "2")]
        assert [(d.name, d.arch, d.compute_units) for d in lazyaccel.devices("rocm")] == [
            ("AMD Radeon RX 7900 XTX", "gfx1100", 96),
            ("AMD Instinct MI355X", "gfx950", 256),
        ]
        assert [d.pci_id for d in lazyaccel.devices("xpu")] == ["8086:0bd5"] * 2


def test_mig():
    with simulate(cuda=["H100:3g.40gb,1g.10gb", "H100"], built=["cuda"]):
        gpus = lazyaccel.devices()
        assert [(d.name[-11:], d.memory >> 30, d.compute_units) for d in gpus[:2]] == [
            ("MIG 3g.40gb", 40, 60),
            ("MIG 1g.10gb", 10, 16),
        ]
        assert [(d.mask_id[:4], d.physical_index) for d in gpus] == [
            *(("MIG-", 0), ("MIG-", 0), ("GPU-", 1))
        ]
        assert lazyaccel.worker_env(1) == {"CUDA_VISIBLE_DEVICES": gpus[1].uuid}
        assert lazyaccel.free_memory() == (39 << 30, 9 << 30, 79 << 30)


@pytest.mark.parametrize(
    ("wanted", "words"),
    [
        ({"cuda": "H100"}, "a count from 0 to 1024 or a list of models"),
        ({"cuda": [1]}, "or a list of models"),
        ({"cuda": ["H101"]}, "cannot simulate the model 'H101': choose from V100"),
        ({"cuda": ["T4:1g.5gb"]}, "for MIG, choose from A100"),
        ({"cuda": ["H100:5g.10gb"]}, "not a MIG profile"),
        ({"cuda": ["H100:4g.40gb,4g.40gb"]}, "more than 7 slices"),
        ({"cuda": ["A100:3g.40gb,1g.5gb"]}, "or 40 GB"),
        ({"tpu": ["v5e"]}, "a count from 0 to 1024, not"),
    ],
)
def test_models_that_make_no_sense(wanted, words):
    with pytest.raises(ValueError, match=words), simulate(**wanted):
        pass
