import pytest

import lazyaccel
from lazyaccel import LazyAccelError, worker_env
from lazyaccel.testing import simulate
from support import nvml
from support.launching import MASK, restored_environ  # noqa: F401
from support.machine import H100, gpu_uuid
from support.running import shown

UUIDS = [gpu_uuid(number) for number in range(8)]


@pytest.mark.parametrize(
    ("mask", "per_worker", "expected"),
    [
        pytest.param(None, 1, list("01234567"), id="no mask"),
        pytest.param(None, 3, ["0,1,2", "3,4,5"], id="a remainder is left out"),
        pytest.param("6,2,5", 1, ["6", "2", "5"], id="the parent's order"),
        pytest.param("7,6,1,0", 2, ["7,6", "1,0"], id="pairs"),
        pytest.param("4, 5,-1,6", 1, ["4", "5"], id="cut short"),
        pytest.param(f"{UUIDS[5]},{UUIDS[1][:12]}", 1, [UUIDS[5], UUIDS[1][:12]], id="UUIDs"),
    ],
)
def test_ranks_are_dealt_what_the_parent_sees(machine, environ, mask, per_worker, expected):
    machine.nvidia(8)
    environ.update({MASK: mask} if mask else {})
    before = dict(environ)
    dealt = [worker_env(rank, per_worker=per_worker) for rank in range(len(expected))]
    assert dealt == [{MASK: each} for each in expected]
    with pytest.raises(LazyAccelError, match=f"no device is left for rank {len(expected)}"):
        worker_env(len(expected), per_worker=per_worker)
    assert worker_env(len(expected) + 1, per_worker=per_worker, share=True) == dealt[1]
    assert environ == before


def test_too_many_ranks_names_the_mask_and_the_remedy(machine, environ):
    machine.nvidia(8)
    environ[MASK] = "3"
    with pytest.raises(LazyAccelError, match=rf"1 cuda device can .*{MASK}='3'.*share=True"):
        worker_env(1)


def test_sharing_cannot_make_up_for_too_few_devices(machine):
    machine.nvidia(2)
    with pytest.raises(LazyAccelError, match="needs 3 devices, but only 2"):
        worker_env(0, per_worker=3, share=True)


@pytest.mark.parametrize("backend", [None, "cuda"])
def test_no_accelerator_sets_nothing(backend):
    assert worker_env(5, backend=backend) == {}


@pytest.mark.parametrize("backend", [None, "cuda"])
@pytest.mark.parametrize("mask", ["", "-1"])
def test_an_empty_mask_stays_empty(machine, environ, backend, mask):
    machine.nvidia(8)
    environ[MASK] = mask
    assert worker_env(0, backend=backend) == {}


def test_the_cpu_override_sets_nothing(machine, environ):
    machine.nvidia(8)
    environ["LAZYACCEL_BACKEND"] = "cpu"
    assert worker_env(9) == {}


def test_a_backend_with_no_mask_sets_nothing(pocl):
    code = "show([lazyaccel.device_count('opencl'), lazyaccel.worker_env(5, backend='opencl')])"
    assert shown("import lazyaccel", code) == [1, {}]


def test_not_knowing_the_devices_is_never_silent(machine, environ, install):
    machine.nvidia(1).edit_gpu(0, UUIDS[0], "GPU-????????")
    install({"torch/__init__.py": "", "torch/version.py": "cuda = '12.8'\nhip = None\n"})
    environ[MASK] = UUIDS[0]
    with pytest.warns(RuntimeWarning, match="no cuda device of their own.*UUID") as caught:
        assert worker_env(0) == {}
    assert caught[0].filename == __file__
    with pytest.raises(LazyAccelError, match=r"cannot give rank 0 .*UUID"):
        worker_env(0, backend="cuda")


@pytest.mark.parametrize("call", [worker_env, lazyaccel.pin])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rank": -1}, "rank must be an integer, 0 or more, not -1"),
        ({"rank": "1"}, "not '1'"),
        ({"rank": 1.0}, "not 1.0"),
        ({"rank": True}, "not True"),
        ({"rank": 0, "per_worker": 0}, "per_worker must be an integer, 1 or more"),
        ({"rank": 0, "backend": "cdua"}, "choose from .*cuda"),
    ],
)
def test_mistakes_are_refused_even_with_no_accelerator(call, arguments, message):
    with pytest.raises(ValueError, match=message):
        call(**arguments)


def test_any_integer_type_is_a_rank(machine):
    class Rank:
        def __index__(self):
            return 2

    machine.nvidia(8)
    assert worker_env(Rank()) == {MASK: "2"}


def test_mixed_models_are_dealt_with_no_cuinit(machine, stand_in_cuda, stand_in_calls):
    machine.nvidia(["NVIDIA T4", H100, "NVIDIA T4"])
    dealt = shown("import lazyaccel; show([lazyaccel.worker_env(rank) for rank in range(3)])")
    assert dealt == [{MASK: "0"}, {MASK: "1"}, {MASK: "2"}]
    assert stand_in_calls() == []


def test_a_gpu_that_the_driver_cannot_start_is_dealt_to_nobody(on_gpu, environ):
    del environ["LAZYACCEL_ROOT"]
    on_gpu("H100", "H100", "H100")
    code = """
        import ctypes, lazyaccel
        os.environ["MODEL_GPUS"] = "H100,H100"  # The third keeps its files.
        def count(take, rank):
            os.environ.update(take(rank) or {})
            cuda, number = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
            cuda.cuInit(0), cuda.cuDeviceGetCount(ctypes.byref(number))
            return number.value
        ways = lazyaccel.worker_env, lazyaccel.pin
        show([[forked(lambda: count(take, rank)) for rank in (1, 2)] for take in ways])
    """
    for last, extra in shown(code):
        assert last == 1
        assert "no device is left for rank 2" in extra


@pytest.mark.parametrize("built", [["rocm"], []])
def test_the_devices_are_gone_through_once_for_all_ranks(built, monkeypatch):
    with simulate(rocm=64, built=built):
        worker_env(0), worker_env(0)
        monkeypatch.setattr("lazyaccel._backends.rocm.BACKEND.select", None)
        assert [worker_env(rank)["HIP_VISIBLE_DEVICES"] for rank in range(64)][-1] == "63"


def test_mig_instances_are_dealt_by_uuid(machine, environ, stand_in_nvml):
    machine.nvidia(1).write("dev/nvidia-caps/nvidia-cap12")
    uuids = [uuid.replace("GPU", "MIG") for uuid in UUIDS[1:4]]
    instances = [nvml.instance(uuid, number) for number, uuid in enumerate(uuids)]
    environ.update(nvml.reporting(nvml.gpu(0, kind="mig"), *instances))
    assert [worker_env(rank) for rank in range(3)] == [{MASK: uuid} for uuid in uuids]
    lazyaccel.pin(2)
    assert [device.uuid for device in lazyaccel.devices()] == [uuids[2]]


def test_having_only_pyopencl_does_not_turn_pinning_off():
    with simulate(cuda=8, opencl=1, built=["opencl"]):
        assert lazyaccel.current() == "opencl"
        assert worker_env(3) == {MASK: "3"}
