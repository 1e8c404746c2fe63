"""The real libcuda, NVML, nvidia-smi and HIP give the expected values, on modelled GPUs."""

import os

import pytest

import lazyaccel
from lazyaccel.testing import simulate
from support import needs
from support.gpu_model import nvidia_uuid
from support.running import TESTS, cli, shown

pytestmark = needs.linux

MIXED = ("T4", "H100", "L4", "A100", "H100")
RADEONS = ("MI210", "RX7900XTX", "MI300X", "RX6700XT")
IMPORTS = f"""
sys.path.insert(0, {str(TESTS / "programs")!r})
import lazyaccel
from differential import ask_runtime, compare_masks
"""
FUZZ = int(os.environ.get("LAZYACCEL_TEST_FUZZ", "1"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "gpus", "rounds"),
    [
        ("cuda", ["H100"] * 4, 500),
        ("cuda", MIXED, 700),
        ("rocm", ["MI210"] * 4, 250),
        ("rocm", RADEONS, 250),
    ],
    ids=["cuda", "mixed cuda", "rocm", "mixed rocm"],
)
@pytest.mark.parametrize("part", [5, pytest.param(1, marks=pytest.mark.full)], ids=["fifth", "all"])
def test_generated_masks_leave_the_same_devices_in_order(on_gpu, backend, gpus, rounds, part):
    rounds //= part
    on_gpu(*gpus)
    code = f"show(compare_masks({backend!r}, {len(set(gpus))}, {rounds * FUZZ}))"
    wrong, counts = shown(IMPORTS, code, timeout=600 * FUZZ)
    assert wrong[:5] == []
    assert min(counts.get(str(count), 0) for count in range(4)) >= rounds // 50


@pytest.mark.parametrize(("backend", "gpus"), [("cuda", MIXED), ("rocm", RADEONS)])
def test_the_fields_are_the_runtimes(on_gpu, backend, gpus):
    on_gpu(*gpus)
    ours, theirs = shown(
        IMPORTS, f"show([lazyaccel.devices({backend!r}), ask_runtime({backend!r})])"
    )
    assert len(theirs) == len(gpus)
    assert [{name: each[name] for name in theirs[0]} for each in ours] == theirs


def check_against_nvidia_smi():
    ours, free, version, theirs, lines = shown(
        IMPORTS,
        """
        import subprocess
        query = "uuid,index,name,pci.bus_id,pci.device_id,memory.total,memory.free,driver_version"
        command = ["nvidia-smi", f"--query-gpu={query}", "--format=csv,noheader,nounits"]
        lines = subprocess.check_output(command, text=True).splitlines()
        asked = lazyaccel.devices("cuda"), lazyaccel.free_memory("cuda")
        show([*asked, lazyaccel.probe("cuda").driver_version, ask_runtime("cuda"), lines])
        """,
    )
    rows = {uuid: row for uuid, *row in (line.split(", ") for line in lines)}
    assert ours
    for gpu, available, runtimes in zip(ours, free, theirs, strict=True):
        if gpu["uuid"].startswith("MIG-") or gpu["integrated"]:
            continue  # nvidia-smi gives no figures for these.
        index, name, address, pci_id, total, smi_free, smi_version = rows[gpu["uuid"]]
        assert {field: gpu[field] for field in runtimes} == runtimes
        assert (gpu["physical_index"], gpu["name"], version) == (int(index), name, smi_version)
        assert address.lower().endswith(gpu["pci_address"])
        assert gpu["pci_id"] == f"{pci_id[6:]}:{pci_id[2:6]}".lower()
        assert gpu["memory"] >> 20 == int(total)
        assert available >> 20 == pytest.approx(int(smi_free), rel=0.05)


@pytest.mark.parametrize("libcuda", ["595", "550"])
def test_the_fields_are_nvidia_smis(on_gpu, monkeypatch, libcuda):
    on_gpu(*MIXED, libcuda=libcuda)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,0,2,3")
    check_against_nvidia_smi()


@pytest.mark.gpu
def test_this_machines_fields_are_nvidia_smis():
    check_against_nvidia_smi()


def test_simulate_models_the_same_gpus_in_the_same_order(on_gpu):
    on_gpu(*MIXED)
    fields = ("name", "pci_address", "arch", "compute_units")
    real = [[each[name] for name in fields] for each in shown(IMPORTS, "show(ask_runtime('cuda'))")]
    with simulate(cuda=MIXED):
        assert [[getattr(d, name) for name in fields] for d in lazyaccel.devices("cuda")] == real


COUNT_CHILDREN = """
import lazyaccel
from lazyaccel._host import files
asked, machine = [], files.machine()
def recall(section, name, find_out):
    asked.extend([name.rpartition(":")[2]] if section == "answers" else [])
    return find_out()
machine.recall = recall
def children(question):
    asked.clear()
    return [question(), *asked]
def field(name, **options):
    return lambda: [getattr(each, name) for each in lazyaccel.devices("cuda", **options)]
"""


def test_only_details_start_children_and_each_only_once(on_gpu):
    """vllm#7472 for the order, and vllm#18979 for the empty mask."""
    on_gpu("L4", "H100")
    code = """
        quick = children(field("index", details=False))
        os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
        stated = children(field("arch"))
        del os.environ["CUDA_DEVICE_ORDER"]
        fastest_first = children(field("arch"))
        os.environ["CUDA_VISIBLE_DEVICES"] = "1"
        masked = children(field("arch"))
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        hidden = children(field("arch", visible=False))
        show([quick, stated, fastest_first, masked, hidden, lazyaccel.is_fork_safe()])
    """
    assert shown(COUNT_CHILDREN, code) == [
        [[None, None]],
        [["sm_89", "sm_90"], "ask_nvml"],
        [["sm_90", "sm_89"], "ask_driver"],
        [["sm_89"]],
        [["sm_89", "sm_90"]],
        True,
    ]


def test_each_free_memory_starts_one_child(on_gpu):
    on_gpu("H100")
    code = 'show([children(lambda: lazyaccel.free_memory("cuda")[0] > 0) for _ in range(2)])'
    assert shown(COUNT_CHILDREN, code) == [[True, "ask_nvml"]] * 2


@pytest.mark.slow
def test_a_driver_that_cannot_start_costs_the_index_and_is_a_fault(on_gpu):
    on_gpu("L4", "H100")
    # The driver reserves far more address space than this, and NVML does not.
    limited = """
        import resource
        size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (size + (1 << 30),) * 2)
    """
    code = """
        from lazyaccel._tools.doctor import findings
        gpus = [(each.index, each.name, each.physical_index) for each in lazyaccel.devices("cuda")]
        show([ask_runtime("cuda"), gpus, [each.code for each in findings() if each.is_fault]])
    """
    real, gpus, faults = shown(IMPORTS, limited, code)
    assert (real, "cannot-start" in faults) == ([], True)
    assert gpus == [[None, "NVIDIA L4", 0], [None, "NVIDIA H100 80GB HBM3", 1]]


@pytest.mark.slow
def test_doctor_explains_a_space_between_uuids(on_gpu):
    on_gpu("H100", "H100")
    first, second = nvidia_uuid(0), nvidia_uuid(1)
    done = cli("doctor", env={"CUDA_VISIBLE_DEVICES": f"{first}, {second}"})
    assert done.returncode == 1
    assert "has a space" in " ".join(done.stdout.split())
    assert f"CUDA_VISIBLE_DEVICES={first},{second}" in "".join(done.stdout.split())
