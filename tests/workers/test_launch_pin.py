import os
import warnings

import pytest

import lazyaccel
from lazyaccel import LazyAccelError, pin
from lazyaccel._workers.launch import pinned_envs
from lazyaccel.testing import simulate
from support import needs, nvml
from support.launching import BATCH_SCRIPT, MASK, STEP, restored_environ, torchrun  # noqa: F401
from support.machine import gpu_uuid
from support.running import really_on, shown

TRY_PIN = f"""
import lazyaccel
def try_pin(*rank, **options):
    try:
        lazyaccel.pin(*rank, **options)
    except lazyaccel.LazyAccelError as error:
        return [os.environ.get({MASK!r}), type(error).__name__, str(error)]
    return [os.environ.get({MASK!r})]
"""
CU_INIT = "import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)"


@pytest.fixture(autouse=True)
def _eight_gpus(machine):
    machine.nvidia(8)
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        yield


def child_pins(arguments="", env=None):
    return shown(TRY_PIN, f"show(try_pin({arguments}))", env=env)


def test_a_pinned_process_uses_device_0(environ):
    environ.update(torchrun(5))
    assert lazyaccel.device_count() == 8
    pin()
    assert [(d.index, d.uuid) for d in lazyaccel.devices()] == [(0, gpu_uuid(5))]


@pytest.mark.parametrize(
    "variables",
    [
        pytest.param({}, id="no launcher"),
        pytest.param(BATCH_SCRIPT, id="batch script"),
        pytest.param({**STEP, "SLURM_LOCALID": "0", "SLURM_PTY_PORT": "1"}, id="srun --pty bash"),
        pytest.param({**torchrun(3), MASK: ""}, id="empty mask"),
        pytest.param({**torchrun(3), "LAZYACCEL_BACKEND": "cpu"}, id="cpu"),
    ],
)
@pytest.mark.parametrize("options", [{}, {"virtual_rank": True, "keep_peers": True}])
def test_nothing_to_do(environ, variables, options):
    environ.update(variables)
    before = dict(environ)
    pin(**options)
    assert environ == before


@pytest.mark.parametrize("mask", ["0", "1"])
def test_one_device_for_two_ranks_is_an_error(environ, mask):
    environ.update({**torchrun(1), MASK: mask})
    with pytest.raises(LazyAccelError, match="no device is left for rank 1"):
        pin()
    pin(share=True)
    assert environ[MASK] == mask


# Pinning twice


@pytest.mark.parametrize("per_worker", [1, 2])
def test_a_worker_that_its_launcher_has_pinned_is_told_so(environ, per_worker):
    environ.update(lazyaccel.worker_env(2, per_worker=per_worker))
    with pytest.raises(LazyAccelError, match=r"already pinned, as by worker_env") as raised:
        pin(2, per_worker=per_worker)
    assert "fewer workers" not in str(raised.value)


@pytest.mark.parametrize("again", [{}, {"rank": 1}, {"per_worker": 2}])
def test_a_second_pin_changes_nothing(environ, again):
    environ.update(torchrun(1))
    pin(per_worker=2)
    environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    before = dict(environ)
    pin(**again)
    assert environ == before
    assert environ[MASK] == "2,3"


def test_a_second_pin_that_asks_for_something_else_says_so(environ):
    pin(3)
    with pytest.warns(RuntimeWarning, match=r"pin\(0\) changes nothing.*rank 3") as caught:
        pin(0)
    assert caught[0].filename == __file__
    with pytest.raises(LazyAccelError, match="needs 2 devices, but only 1"):
        pin(3, per_worker=2)
    assert environ[MASK] == "3"


def test_a_new_mask_undoes_the_pin(environ):
    pin(1)
    environ[MASK] = "4,5"
    pin(1)
    assert environ[MASK] == "5"


@pytest.mark.parametrize("junk", ["", "1", "[1]", '[{"backend": "cuda"}]', "[" * 5000])
def test_a_mark_that_is_not_ours_is_ignored(environ, junk):
    environ["LAZYACCEL_PINNED"] = junk
    pin(2)
    pin(2)
    assert environ[MASK] == "2"


def test_a_descendant_of_the_same_rank_stays_as_it_is(environ):
    environ.update(torchrun(3))
    pin()
    assert child_pins() == child_pins("3") == ["3"]
    assert "no device is left for rank 1" in child_pins("1")[2]


@pytest.mark.parametrize("inner", [0, 1, 3])
def test_a_descendant_with_a_rank_of_its_own_divides_further(environ, inner):
    environ["OMPI_COMM_WORLD_LOCAL_RANK"] = "1"
    pin(per_worker=4)
    assert child_pins(env=torchrun(inner)) == child_pins(inner) == [str(4 + inner)]


@pytest.mark.parametrize(("per_worker", "mask"), [(1, "1"), (4, "5")])
def test_a_descendant_whose_script_copies_the_rank(environ, per_worker, mask):
    environ["OMPI_COMM_WORLD_LOCAL_RANK"] = "1"
    pin(per_worker=per_worker)
    assert child_pins(env={"LOCAL_RANK": 1}) == [mask]


def test_an_inner_launcher_with_too_many_ranks_is_an_error(environ):
    environ["OMPI_COMM_WORLD_LOCAL_RANK"] = "1"
    pin()
    assert "no device is left for rank 1" in child_pins(env=torchrun(1))[2]


def test_a_worker_given_the_marked_variables_ignores_its_parents_rank(environ):
    environ.update(torchrun(1))
    assert child_pins(env=pinned_envs(None, None, 1, False)[6]) == ["6"]


# Tasks that Slurm has bound


@pytest.mark.parametrize(
    ("mask", "variables"),
    [
        ("3", {"SLURM_GPUS_PER_TASK": "1"}),
        ("6,7", {"SLURMD_TRES_BIND": "gpu:per_task:2", "SLURM_GPUS_PER_TASK": "1"}),
        ("1", {"SLURMD_TRES_BIND": "gpu:single:2", "SLURM_GPUS_ON_NODE": "1"}),
        ("6,7", {"SLURM_GPUS_PER_TASK": "h100:2"}),
        ("6,7", {"SLURM_TRES_PER_TASK": "cpu=8,gres/gpu:h100=2"}),
        ("6,7", {"SLURM_TRES_PER_TASK": "gres:gpu:2"}),
        ("6,7", {"SLURM_TRES_BIND": "gres/gpu:verbose,per_task:2+gres/nic:closest"}),
        ("6,7", {"SLURM_GPU_BIND": "mask_gpu:0x3,0xc,0x30,0xc0"}),
        ("0", {"SLURM_GPU_BIND": "verbose,map_gpu:3,2,1,0", "SLURM_GPUS_ON_NODE": "1"}),
        ("1", {"SLURM_NTASKS_PER_GPU": "2", "SLURM_GPUS_ON_NODE": "1"}),
        ("3", {}),
        ("6,7", {"SLURM_GPUS_PER_TASK": "2", "PMI_LOCAL_RANK": "3", "PALS_LOCAL_RANKID": "3"}),
    ],
    ids=str,
)
def test_a_bound_task_stays_as_it_is(environ, mask, variables):
    environ.update({**STEP, "SLURM_LOCALID": "3", MASK: mask, **variables})
    before = dict(environ)
    pin()
    assert environ == before


@pytest.mark.parametrize("copied", [{}, {"LOCAL_RANK": "3"}], ids=["plain", "in a container"])
@pytest.mark.parametrize("rank", [None, 3])
def test_a_task_bound_by_its_cgroup_stays_as_it_is(machine, environ, copied, rank):
    machine.remove(*(f"dev/nvidia{minor}" for minor in range(8) if minor != 3))
    machine.write("proc/driver/nvidia/params", "ModifyDeviceFiles: 0\n")
    environ.update({**STEP, "SLURM_LOCALID": "3", "SLURM_GPUS_PER_TASK": "1", MASK: "0", **copied})
    pin(rank)
    assert [device.uuid for device in lazyaccel.devices()] == [gpu_uuid(3)]


@pytest.mark.parametrize(
    "variables",
    [
        pytest.param({}, id="unbound"),
        pytest.param({"SLURM_GPUS_PER_TASK": "1", "SLURM_GPU_BIND": "none"}, id="--gpu-bind=none"),
        pytest.param({"SLURM_GPUS_PER_TASK": "1"}, id="a Slurm that allocates without binding"),
        pytest.param({"SLURMD_TRES_BIND": "gpu:mask_gpu:0x3*2,c"}, id="the same, with masks"),
        pytest.param({"SLURM_GPU_BIND": "closest"}, id="all are closest"),
    ],
)
def test_tasks_that_see_the_whole_step_are_pinned(environ, variables):
    environ.update({**STEP, "SLURM_LOCALID": "2", MASK: "4,5,6,7", **variables})
    pin()
    assert environ[MASK] == "6"


@pytest.mark.parametrize(
    "variables",
    [
        pytest.param({"SLURM_GPUS_ON_NODE": "1"}, id="srun -n 2 --gres=gpu:1"),
        pytest.param({"SLURM_GPUS_ON_NODE": "", "SLURM_STEP_GPUS": "1"}, id="the same, older"),
        pytest.param({"SLURM_GPUS_PER_TASK": "1", **torchrun(1)}, id="torchrun in a bound task"),
    ],
)
def test_too_few_devices_is_not_mistaken_for_binding(environ, variables):
    environ.update({**STEP, "SLURM_LOCALID": "1", MASK: "1", **variables})
    with pytest.raises(LazyAccelError, match="no device is left for rank 1"):
        pin()


@pytest.mark.parametrize(
    ("rank", "variables"), [("", torchrun(1)), ("", {"LOCAL_RANK": "1"}), ("1", {})], ids=str
)
def test_a_bound_tasks_own_workers_divide_its_devices(environ, rank, variables):
    environ.update({**STEP, "SLURM_LOCALID": "1", "SLURM_GPUS_PER_TASK": "4", MASK: "4,5,6,7"})
    environ["SLURM_TASK_PID"] = str(os.getpid())
    pin(1)
    assert environ[MASK] == "4,5,6,7"
    assert child_pins(rank, env=variables) == ["5"]


@pytest.mark.parametrize(("before", "after"), [("4,5,6,7", "7"), ("5", "5")])
def test_flux_gives_a_task_all_of_the_jobs_devices_or_its_own(environ, before, after):
    environ.update({"FLUX_TASK_LOCAL_ID": "3", MASK: before})
    pin()
    assert environ[MASK] == after


# A virtual rank


def told(variables=os.environ):
    """The mask, and what torch and JAX take their device from."""
    return [variables.get(name) for name in (MASK, "LOCAL_RANK", "JAX_LOCAL_DEVICE_IDS")]


def child_ranks(arguments="", env=None):
    """A child's local rank, and its mask once it has pinned."""
    return shown(TRY_PIN, f"show([lazyaccel.local_rank(), *try_pin({arguments})])", env=env)


@pytest.mark.parametrize(
    "launcher", [torchrun(3), {"OMPI_COMM_WORLD_LOCAL_RANK": "3"}, {**STEP, "SLURM_LOCALID": "3"}]
)
def test_frameworks_are_told_0_and_local_rank_tells_the_truth(environ, launcher):
    environ.update(launcher)
    for _ in range(2):
        pin(per_worker=2, virtual_rank=True)
        assert told() == ["6,7", "0", "0,1"]
        assert lazyaccel.local_rank() == 3
    assert {**launcher, "LOCAL_RANK": "0"}.items() <= environ.items()
    assert child_ranks() == [3, "6,7"]


def test_a_virtual_rank_with_no_launcher_is_the_one_given():
    pin(2, virtual_rank=True)
    assert (told(), lazyaccel.local_rank()) == (["2", "0", "0"], 2)
    assert child_ranks() == [2, "2"]


@pytest.mark.parametrize("parent", [{}, torchrun(1), {"MPT_LRANK": "1"}, {"MPT_LRANK": "5"}])
@pytest.mark.parametrize(("keep_peers", "mask"), [(False, "5"), (True, "5,6,7,0,1,2,3,4")])
def test_a_worker_given_a_virtual_rank_knows_it(environ, parent, keep_peers, mask):
    environ.update(parent)
    variables = lazyaccel.worker_env(5, virtual_rank=True, keep_peers=keep_peers)
    assert told(variables) == [mask, "0", "0"]
    assert child_ranks(env=variables) == child_ranks("5", env=variables) == [5, mask]


def test_a_task_that_slurm_has_bound_is_still_told_0(environ):
    environ.update({**STEP, "SLURM_LOCALID": "3", "SLURM_GPUS_PER_TASK": "2", MASK: "6,7"})
    pin(virtual_rank=True)
    assert told() == ["6,7", "0", "0,1"]
    assert child_ranks() == [3, "6,7"]


@pytest.mark.parametrize(("launcher", "rank"), [(torchrun(3), None), ({}, 3)])
def test_a_pinned_process_can_still_be_told_0(environ, launcher, rank):
    environ.update(launcher)
    pin(rank, keep_peers=True)
    pin(rank, virtual_rank=True)
    assert told() == ["3,4,5,6,7,0,1,2", "0", "0"]
    assert child_ranks() == [3, "3,4,5,6,7,0,1,2"]


@pytest.mark.parametrize("outer", [torchrun(1), {"OMPI_COMM_WORLD_LOCAL_RANK": "1"}])
@pytest.mark.parametrize("inner", [0, 2])
def test_an_inner_torchruns_ranks_are_true(environ, outer, inner):
    environ.update(outer)
    pin(per_worker=4, virtual_rank=True)
    variables = {**torchrun(inner), "TORCHELASTIC_ERROR_FILE": "inner.json"}
    assert child_ranks(env=variables) == [inner, str(4 + inner)]


def test_a_simulation_takes_its_virtual_rank_with_it(environ):
    environ.update(torchrun(1))
    before = dict(environ)
    with simulate(rocm=2):
        pin(virtual_rank=True)
        assert environ["LOCAL_RANK"] == "0"
    assert environ == before


# Peers


def test_peers_stay_visible_and_are_not_dealt_again(environ):
    environ.update({**torchrun(1), MASK: "4,5,6,7"})
    pin(keep_peers=True)
    pin(keep_peers=True)
    assert [environ[MASK]] == child_pins() == child_pins("1") == ["5,6,7,4"]
    assert "the rest being peers'" in child_pins("2")[2]
    with pytest.raises(LazyAccelError, match="needs 2 devices, but only 1"):
        pin(per_worker=2)


def test_an_inner_launcher_divides_only_the_ranks_own_devices(environ):
    environ["OMPI_COMM_WORLD_LOCAL_RANK"] = "3"
    pin(per_worker=2, keep_peers=True)
    assert child_pins(env=torchrun(1)) == ["7"]
    assert child_pins("keep_peers=True", env=torchrun(1)) == ["7,0,1,2,3,4,5,6"]
    assert "no device is left for rank 2" in child_pins(env=torchrun(2))[2]


def test_keeping_peers_does_not_share_them():
    with pytest.raises(LazyAccelError, match="no device is left for rank 8"):
        pin(8, keep_peers=True)
    assert lazyaccel.worker_env(9, keep_peers=True, share=True) == {MASK: "1,2,3,4,5,6,7,0"}


# Too late


@pytest.mark.slow
@needs.cuda_python
def test_cudf_4827_an_import_started_cuda_before_the_worker_was_pinned(working_cuda, install):
    site = install({"frames.py": "import lazyaccel\nlazyaccel.init('cuda')\n"})
    mask, kind, message = shown(TRY_PIN, "import frames; show(try_pin(1))")
    assert (mask, kind) == (None, "AlreadyInitializedError")
    assert f"{site / 'frames.py'}:2" in message
    # The launcher's way out: the mask is there before the worker's first import.
    code = "import frames, lazyaccel; show([device.uuid for device in lazyaccel.devices()])"
    assert shown(code, env=lazyaccel.worker_env(1)) == [gpu_uuid(1)]


def test_an_unwatched_start_says_how_to_find_the_culprit(working_cuda):
    mask, kind, message = shown(CU_INIT, TRY_PIN, "show(try_pin())", env=torchrun(1))
    assert (mask, kind) == (None, "AlreadyInitializedError")
    assert "cuInit has run" in message
    assert "lazyaccel trace" in message


def test_a_failed_start_of_the_real_driver_is_too_late_as_well(real_libcuda):
    assert shown(CU_INIT, TRY_PIN, "show(try_pin(1))")[:2] == [None, "AlreadyInitializedError"]


def test_a_child_forked_after_the_start_is_told_the_way_out(working_cuda):
    mask, kind, message = shown(TRY_PIN, CU_INIT, "show(forked(lambda: try_pin(1)))")
    assert (mask, kind) == (None, "AlreadyInitializedError")
    assert "--clean-workers" in message


def test_children_forked_before_the_start_are_pinned(working_cuda):
    code = "lazyaccel.device_count(); show([forked(lambda: try_pin(rank)) for rank in (0, 7)])"
    assert shown(TRY_PIN, code) == [["0"], ["7"]]


def test_signs_that_cannot_tell_warn_and_pin(machine, environ, stand_in_nvml):
    machine.write("dev/dxg")
    environ.update(nvml.reporting(*map(nvml.gpu, range(8))))
    code = """
        import ctypes, warnings
        ctypes.CDLL("libnvidia-ml.so.1")
        with warnings.catch_warnings(record=True) as caught:
            result = try_pin(1)
        show([result, [[each.filename, str(each.message)] for each in caught]])
    """
    result, [[filename, message]] = shown(TRY_PIN, code, under=really_on(machine, "dev"))
    assert (result, filename) == (["1"], "<string>")
    assert "may have started" in message


@pytest.mark.parametrize(
    ("before", "env", "mask"),
    [
        pytest.param("lazyaccel.pin()", torchrun(2), "2", id="pinned in time"),
        pytest.param("", {**STEP, "SLURM_LOCALID": 2, MASK: 2}, "2", id="bound"),
        pytest.param("", {}, None, id="no launcher"),
    ],
)
def test_it_is_never_too_late_to_change_nothing(working_cuda, before, env, mask):
    assert shown(TRY_PIN, before, CU_INIT, "show(try_pin())", env=env) == [mask]


def test_only_the_pinned_backends_runtime_matters(pocl):
    code = "lazyaccel.init('opencl'); show([try_pin(1, backend='opencl')[1], try_pin(1)])"
    assert shown(TRY_PIN, code) == ["AlreadyInitializedError", ["1"]]
