"""`peers`, `fabric` and `confidential`, through the real NVML over a model of the kernel's part."""

import json

import pytest

import lazyaccel
from lazyaccel.testing import simulate
from support.gpu_model import pci_address
from support.running import cli, shown

LINKS = """
import lazyaccel
show([[gpu.peers, gpu.fabric, gpu.confidential] for gpu in lazyaccel.devices("cuda")])
"""
CLUSTER = "00110000-0200-0000-0300-000004000000"
LINKED = {"MODEL_NVLINK": "abaa", "MODEL_CLIQUE": "7", "MODEL_CONFIDENTIAL": "1"}


@pytest.mark.parametrize("driver", ["535", "550"])
def test_a_machine_without_any(on_gpu, driver):
    on_gpu("H100", "H100", libcuda=driver)
    assert shown(LINKS) == [[[], None, False]] * 2


@pytest.mark.parametrize(("driver", "clique"), [("535", 0), ("550", 7)])  # 535 has no cliques.
def test_a_machine_with_all_three(on_gpu, driver, clique):
    on_gpu(*["H100"] * 4, libcuda=driver)
    found = shown(LINKS, env={**LINKED, "CUDA_VISIBLE_DEVICES": "2,1"})
    fabric = f"{CLUSTER}.{clique}"
    assert found == [[[pci_address(0), pci_address(3)], fabric, True], [[], fabric, True]]


def test_without_nvml_they_are_not_known(on_gpu):
    on_gpu("H100", nvml=False)
    assert shown(LINKS, env=LINKED) == [[None, None, None]]


@pytest.mark.slow
def test_a_snapshot_keeps_them_but_for_the_clusters_name(on_gpu):
    on_gpu(*["H100"] * 4, libcuda="550")
    text = cli("snapshot", env=LINKED).stdout
    with simulate(json.loads(text)):
        gpus = lazyaccel.devices("cuda")
    assert [len(gpu.peers) for gpu in gpus] == [2, 0, 2, 2]
    assert {(gpu.fabric[36:], gpu.confidential) for gpu in gpus} == {(".7", True)}
    assert len({gpu.fabric for gpu in gpus}) == 1
    assert CLUSTER not in text


def test_simulate_links_the_gpus_of_one_board():
    with simulate(cuda=10):
        gpus = lazyaccel.devices("cuda")
        assert gpus[0].peers == tuple(gpu.pci_address for gpu in gpus[1:8])
        assert gpus[9].peers == (gpus[8].pci_address,)
        assert lazyaccel.devices("cuda", details=False)[0].peers is None
    models = ["L4", "L4", "GB200", "GB200", "H100 CC", "A100:7g.40gb"]
    with simulate(cuda=models):
        gpus = lazyaccel.devices("cuda", visible=False)
        assert [len(gpu.peers) for gpu in gpus] == [0, 0, 1, 1, 0, 0]
        assert [bool(gpu.fabric) for gpu in gpus] == [name == "GB200" for name in models]
        assert [gpu.confidential for gpu in gpus] == [name == "H100 CC" for name in models]
