"""Each vendor's mask, end to end: what a worker sees under the variables that it is dealt."""

import os
from itertools import permutations
from unittest import mock

import pytest

import lazyaccel
from lazyaccel import LazyAccelError, devices, mask_for
from lazyaccel.testing import simulate
from support.launching import STEP, restored_environ  # noqa: F401
from support.machine import H100, gpu_address, gpu_uuid
from support.running import shown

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
    ("mlu", {CUDA: "5,2"}, [5, 2]),
    ("mlu", {"CN_VISIBLE_DEVICES": "1,3", CUDA: "0"}, [1, 3]),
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
        with pytest.raises(LazyAccelError, match="no device is left"):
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


def test_an_xpu_task_bound_by_its_selector_stays_as_it_is():
    masks = {"ONEAPI_DEVICE_SELECTOR": "level_zero:3"}
    with simulate(xpu=8, env={**STEP, "SLURM_LOCALID": "3", **masks}):
        lazyaccel.pin()
        assert seen("xpu") == [3]


@pytest.mark.parametrize("call", [lazyaccel.worker_env, lazyaccel.pin, lazyaccel.claim])
def test_torchs_name_for_amd_gpus_is_not_taken_for_no_device(call):
    with simulate(rocm=2, built=["rocm"]), pytest.raises(LazyAccelError, match='backend="rocm"'):
        call(1, backend=lazyaccel.device_type())


def test_torch_counts_a_workers_own_devices_before_its_runtime_starts(torch):
    """Until then torch reads the masks itself, and by other rules than the runtime's."""
    workers = []
    for backend, masks, _ in CASES:
        if backend in ("cuda", "rocm", "xpu"):
            with simulate(**{backend: 8}, env=masks):
                workers += [(backend, masks | lazyaccel.worker_env(1), 1)]
                workers += [(backend, masks | mask_for([]), 0)] if backend != "xpu" else []
    code = f"""
        import torch
        from unittest import mock
        def count(backend, variables):
            torch.version.hip = "7.2" if backend == "rocm" else None
            with mock.patch.dict(os.environ, variables):
                return len((torch.xpu if backend == "xpu" else torch.cuda)._parse_visible_devices())
        show([count(backend, variables) for backend, variables, _ in {workers}])
    """
    assert shown(code) == [expected for *_, expected in workers]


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


KEEP_THEIR_OWN_ORDER = ("xpu", "npu", "neuron")


@pytest.mark.parametrize(("backend", "masks", "visible"), CASES, ids=str)
def test_keep_peers_rotates_the_devices_or_says_that_it_cannot(backend, masks, visible):
    with simulate(**{backend: 8}, env=masks):
        if backend in KEEP_THEIR_OWN_ORDER:
            with pytest.raises(LazyAccelError, match="keeps its own order"):
                lazyaccel.pin(1, keep_peers=True)
            assert seen(backend) == visible
        else:
            lazyaccel.pin(1, keep_peers=True)
            assert seen(backend) == [*visible[1:], visible[0]]


@pytest.mark.parametrize(("backend", "masks", "visible"), CASES, ids=str)
def test_mask_for_shows_exactly_these_in_this_order_or_refuses(backend, masks, visible):
    with simulate(**{backend: 8}, env=masks):
        found, before = devices(details=False), dict(os.environ)
        indices = range(len(found))
        for chosen in [indices, *permutations(indices, 1), *permutations(indices[-3:], 2)]:
            is_a_run = list(chosen) == list(range(chosen[0], chosen[-1] + 1))
            if (backend in KEEP_THEIR_OWN_ORDER and chosen[0] > chosen[-1]) or (
                backend == "neuron" and not is_a_run
            ):
                with pytest.raises(LazyAccelError, match=r"own order|consecutive"):
                    mask_for(found[index] for index in chosen)
            else:
                variables = mask_for(found[index] for index in chosen)
                assert seen(backend, variables) == [visible[index] for index in chosen]
        assert os.environ == before


@pytest.mark.parametrize(("backend", "variable"), [("cuda", CUDA), ("rocm", ROCR), ("rocm", HIP)])
def test_mask_for_knows_a_device_listed_under_another_mask(environ, backend, variable):
    with simulate(**{backend: 4}):
        earlier = devices()
        environ[variable] = "3,1"
        assert seen(backend, mask_for([earlier[1], earlier[3]])) == [1, 3]
        everything = devices(visible=False)
        assert seen(backend, mask_for(everything[3:])) == [3]
        for hidden in (earlier[0], everything[0]):
            with pytest.raises(LazyAccelError, match=f"cannot see .*{hidden.uuid}.*{variable}"):
                mask_for([hidden])
        del environ[variable]
        assert seen(backend, mask_for(everything[:1])) == [0]


def test_mask_for_refuses_a_hidden_device_that_has_no_name():
    with simulate(mlu=4, env={"MLU_VISIBLE_DEVICES": "2"}):
        assert seen("mlu", mask_for(devices())) == [2]
        with pytest.raises(LazyAccelError, match="cannot see the mlu device"):
            mask_for(devices(visible=False)[:1])


def test_mask_for_on_mixed_models_goes_by_the_drivers_order(machine, environ, stand_in_cuda):
    machine.nvidia(2)
    machine.edit_gpu(1, H100, "NVIDIA B200")
    environ["STAND_IN_CUDA_DEVICES"] = f"{gpu_address(1)} {gpu_address(0)}"
    assert mask_for(each for each in devices() if each.uuid == gpu_uuid(0)) == {CUDA: "1"}


def test_mask_for_no_devices():
    assert mask_for(devices()) == {}
    for backend in ("cuda", "rocm"):
        with simulate(**{backend: 2}):
            assert seen(backend, mask_for([])) == []
    with simulate(xpu=2), pytest.raises(LazyAccelError, match="hide every xpu device"):
        mask_for([])


def test_mask_for_several_backends(environ):
    with simulate(cuda=2, rocm=2):
        variables = mask_for([devices("rocm")[0], devices("cuda")[1]])
        assert (seen("cuda", variables), seen("rocm", variables)) == ([1], [0])
        environ[CUDA] = "0,1"  # ROCm reads it too.
        with pytest.raises(LazyAccelError, match=f"different values of {CUDA}"):
            mask_for([devices("rocm")[0], devices("cuda")[1]])


@pytest.mark.parametrize(
    ("restrict", "problem"), [("{}", "has no mask"), ("{'N': str(len(d))}", "single out")]
)
def test_mask_for_a_backend_that_cannot_choose(restrict, problem):
    code = f"""
        import lazyaccel as a
        class Acme(a.Backend):
            name = "acme"
            def scan(self, details): return a.Inventory("available", "", (a.Device("acme"),) * 2)
            def restrict(self, d): return {restrict}
        a.register(Acme())
        a.mask_for(a.devices("acme"))
        try:
            a.mask_for(a.devices("acme")[1:])
        except a.LazyAccelError as error:
            show(str(error))
    """
    assert problem in shown(code)


@pytest.mark.parametrize("fields", [{"index": 7}, {"physical_index": 5}, {}], ids=str)
def test_mask_for_does_not_take_another_device_for_the_only_one(fields):
    with simulate(cuda=1), pytest.raises(LazyAccelError, match="cannot see the cuda device"):
        mask_for([lazyaccel.Device("cuda", **fields)])


def test_mask_for_bad_input():
    with simulate(cuda=2):
        with pytest.raises(TypeError, match="not 0"):
            mask_for([0, 1])
        with pytest.raises(TypeError, match=r"write mask_for\(\[device\]\)"):
            mask_for(devices()[0])
        with pytest.raises(ValueError, match="only once"):
            mask_for(devices()[:1] * 2)
        with pytest.raises(ValueError, match="unknown backend 'nope'"):
            mask_for([lazyaccel.Device("nope", 0)])
