"""Each vendor's mask, end to end: what a worker sees under the variables that it is dealt."""

import os
from unittest import mock

import pytest

import lazyaccel
from lazyaccel.testing import simulate
from support.launching import STEP, restored_environ  # noqa: F401

ROCR, HIP, CUDA = "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"
ALL = list(range(8))

# The parent's masks, and the positions on the machine of the devices that they leave.
CASES = [
    ("cuda", {}, ALL),
    ("cuda", {CUDA: "5,1,7,2"}, [5, 1, 7, 2]),
    ("rocm", {}, ALL),
    ("rocm", {ROCR: "6,4,2,0"}, [6, 4, 2, 0]),
    ("rocm", {HIP: "7,7,1"}, [7, 1]),
    ("rocm", {CUDA: "3,2"}, [3, 2]),
    ("rocm", {HIP: "3,2", CUDA: "3,2"}, [3, 2]),
    ("rocm", {HIP: "3,2", CUDA: "0"}, [3, 2]),
    ("rocm", {ROCR: "7,6,5,4,3", HIP: "4,0,2,1"}, [3, 7, 5, 6]),
    ("rocm", {ROCR: "4,5,6,7", CUDA: "0,1,2,3"}, [4, 5, 6, 7]),
    ("xpu", {}, ALL),
    ("xpu", {"ZE_AFFINITY_MASK": "6,1,3,4"}, [1, 3, 4, 6]),
    ("xpu", {"ONEAPI_DEVICE_SELECTOR": "level_zero:gpu"}, ALL),
    ("xpu", {"ZE_AFFINITY_MASK": "4,5,6,7", "ONEAPI_DEVICE_SELECTOR": "level_zero:1,3"}, [5, 7]),
    ("hpu", {}, ALL),
    ("npu", {}, ALL),
    ("npu", {"ASCEND_RT_VISIBLE_DEVICES": "1,3,4,6"}, [1, 3, 4, 6]),
    ("neuron", {}, ALL),
    ("neuron", {"NEURON_RT_VISIBLE_CORES": "2-5"}, [2, 3, 4, 5]),
    ("neuron", {"NEURON_RT_NUM_CORES": "4"}, [0, 1, 2, 3]),
    ("tpu", {}, ALL),
    ("tpu", {"TPU_VISIBLE_CHIPS": "4,5,6,7"}, [4, 5, 6, 7]),
    ("tpu", {"TPU_VISIBLE_DEVICES": "2,3"}, [2, 3]),
]


def seen(backend, variables=()):
    """The positions on the machine of the visible devices, by index."""
    with mock.patch.dict(os.environ, variables):
        found = lazyaccel.devices(backend, visible=False, details=False)
    indices = {device.index: n for n, device in enumerate(found) if device.index is not None}
    return [indices[index] for index in range(len(indices))]


@pytest.mark.parametrize("per_worker", [1, 2])
@pytest.mark.parametrize(("backend", "masks", "visible"), CASES, ids=str)
def test_workers_see_their_own_part_of_what_the_parent_sees(backend, masks, visible, per_worker):
    parts = [visible[n : n + per_worker] for n in range(0, len(visible), per_worker)]
    with simulate(**{backend: 8}, env=masks):
        assert seen(backend) == visible
        dealt = [lazyaccel.worker_env(rank, per_worker=per_worker) for rank in range(len(parts))]
        assert [seen(backend, variables) for variables in dealt] == parts
        with pytest.raises(lazyaccel.LazyAccelError, match="no device is left"):
            lazyaccel.worker_env(len(parts), per_worker=per_worker)
        for _ in range(2):
            lazyaccel.pin(len(parts) - 1, per_worker=per_worker)
            assert seen(backend) == parts[-1]


@pytest.mark.parametrize("backend", ["cuda", "rocm", "xpu", "hpu", "npu", "neuron", "tpu"])
def test_a_workers_devices_can_be_dealt_again(environ, backend):
    with simulate(**{backend: 8}):
        environ.update(lazyaccel.worker_env(1, per_worker=4))
        assert [seen(backend, lazyaccel.worker_env(rank)) for rank in range(4)] == [
            [position] for position in range(4, 8)
        ]


@pytest.mark.parametrize("variable", [ROCR, HIP])
def test_rocm_keeps_uuids(environ, variable):
    with simulate(rocm=4):
        uuids = [device.uuid for device in lazyaccel.devices()]
        environ[variable] = f"{uuids[3]},{uuids[1]}"
        assert lazyaccel.worker_env(1) == {variable: uuids[1]}


@pytest.mark.parametrize("masks", [{ROCR: "3"}, {ROCR: "3", CUDA: "0"}], ids=str)
def test_a_rocm_task_bound_by_its_site_stays_as_it_is(masks):
    with simulate(rocm=8, env={**STEP, "SLURM_LOCALID": "3", **masks}):
        lazyaccel.pin()
        assert seen("rocm") == [3]


def test_each_backend_is_pinned_on_its_own():
    with simulate(cuda=4, npu=4):
        for _ in range(2):
            lazyaccel.pin(2)
            lazyaccel.pin(2, backend="npu")
        assert seen("cuda") == seen("npu") == [2]


def test_vllm_33938_reading_the_arch_at_import_leaves_a_worker_free_to_be_pinned():
    with simulate(rocm=8, built=["rocm"]):
        assert lazyaccel.devices()[0].arch.startswith("gfx")
        lazyaccel.pin(5)
        assert lazyaccel.device_count() == 1
        assert seen("rocm") == [5]
