import os
import subprocess
import sys

import pytest

import lazyaccel
from support import needs
from support.launching import BATCH_SCRIPT, STEP, restored_environ, torchrun  # noqa: F401
from support.running import run, shown

OPEN_MPI = "OMPI_COMM_WORLD_LOCAL_RANK"
VARIABLES = [
    "LOCAL_RANK",
    OPEN_MPI,
    "MPI_LOCALRANKID",
    "MV2_COMM_WORLD_LOCAL_RANK",
    "MVP_COMM_WORLD_LOCAL_RANK",
    "HOROVOD_LOCAL_RANK",
    "MPT_LRANK",
    "FLUX_TASK_LOCAL_ID",
    "PALS_LOCAL_RANKID",
    "PMI_LOCAL_RANK",
    "SLURM_LOCALID",
]
PTY = {**STEP, "SLURM_PTY_PORT": "40405"}
PRINT_RANK = "import lazyaccel; print(lazyaccel.local_rank())"


def test_no_launcher_is_no_rank(environ):
    environ.update(RANK="3", PMI_RANK="3")  # These count across nodes.
    assert lazyaccel.local_rank() is None


@pytest.mark.parametrize("variable", VARIABLES)
@pytest.mark.parametrize("rank", [0, 11])
def test_each_launcher(environ, variable, rank):
    environ[variable] = str(rank)
    assert lazyaccel.local_rank() == rank


@pytest.mark.parametrize("text", ["", " ", "-1"])
def test_not_distributed_gives_way_to_the_next_launcher(environ, text):
    environ["LOCAL_RANK"] = text
    assert lazyaccel.local_rank() is None
    environ[OPEN_MPI] = "2"
    assert lazyaccel.local_rank() == 2


@pytest.mark.parametrize("text", ["-2", "1.0", "1_0", "²", "$SLURM_LOCALID", "0,1", "9" * 5000])
def test_a_bad_rank_is_quoted_rather_than_passed_over(environ, text):
    environ.update(LOCAL_RANK=text, SLURM_LOCALID="1")
    with pytest.raises(lazyaccel.LazyAccelError) as caught:
        lazyaccel.local_rank()
    assert f"LOCAL_RANK={text!r}" in str(caught.value)


@pytest.mark.parametrize(
    ("extra", "rank"),
    [
        pytest.param({}, None, id="batch script"),
        pytest.param({"SLURM_STEP_ID": "4294967290"}, None, id="salloc's shell"),
        pytest.param({"SLURM_STEP_ID": "0"}, 0, id="srun"),
        pytest.param({"SLURM_STEPID": "3"}, 0, id="old srun"),
        pytest.param({OPEN_MPI: "2"}, 2, id="mpirun in a batch script"),
        pytest.param({"PALS_LOCAL_RANKID": "0"}, 0, id="PALS in a batch script"),
        pytest.param(PTY, None, id="srun --pty bash"),
        pytest.param({**PTY, "PMI_LOCAL_RANK": "0"}, None, id="the same on a Cray"),
        pytest.param({**PTY, **torchrun(0)}, 0, id="torchrun in that shell"),
        pytest.param({**PTY, "SLURM_LOCALID": "1"}, 1, id="srun in that shell"),
        pytest.param({**PTY, "SLURM_STEP_NUM_TASKS": "4"}, 0, id="its first task"),
    ],
)
def test_slurms_rank_0_counts_only_under_srun(environ, extra, rank):
    environ.update({**BATCH_SCRIPT, **extra})
    assert lazyaccel.local_rank() == rank


@needs.linux
@pytest.mark.parametrize(
    ("terminal", "tasks", "script", "rank"),
    [
        pytest.param(True, 1, '"$@"; :', None, id="srun --pty bash"),
        pytest.param(True, 8, '"$@"; :', None, id="srun -n 8 --pty bash"),
        pytest.param(True, 1, 'exec "$@"', None, id="srun --pty python"),
        pytest.param(True, 8, 'exec "$@"', 0, id="srun -n 8 --pty python"),
        pytest.param(False, 1, 'exec "$@"', 0, id="srun python, from such a shell"),
        pytest.param(False, 8, '"$@"; :', 0, id="srun -n 8 job.sh, from such a shell"),
    ],
)
def test_a_task_on_a_terminal(environ, terminal, tasks, script, rank):
    environ.update(PTY, SLURM_LOCALID="0", SLURM_STEP_NUM_TASKS=str(tasks))
    task = ["sh", "-c", f"export SLURM_TASK_PID=$$; {script}", "sh", sys.executable, "-c"]
    master, slave = os.openpty()
    with open(master), open(slave):
        stdin = slave if terminal else subprocess.DEVNULL
        assert subprocess.check_output([*task, PRINT_RANK], stdin=stdin, text=True) == f"{rank}\n"


@pytest.mark.parametrize("inner", VARIABLES[:-1])
def test_the_usual_order_holds_where_ancestors_tell_nothing(inner):
    variables = {**STEP, OPEN_MPI: 1, "SLURM_LOCALID": 1, inner: 5}
    if inner not in ("LOCAL_RANK", OPEN_MPI):
        del variables[OPEN_MPI]
    assert shown("import lazyaccel; show(lazyaccel.local_rank())", env=variables) == 5


def launch(variables, *command):
    """Code that starts a Python as a launcher would: with its own variables, and these."""
    return (
        "import os, subprocess, sys; "
        f"subprocess.run([sys.executable, *{command!r}], env={{**os.environ, **{variables!r}}})"
    )


@needs.linux
@pytest.mark.parametrize("flipped", [False, True])
@pytest.mark.parametrize(
    "pair",
    [
        (torchrun(1), {OPEN_MPI: "2"}),
        (torchrun(1), {**STEP, "SLURM_LOCALID": "2"}),
        ({"MPI_LOCALRANKID": "1"}, {**STEP, "SLURM_LOCALID": "2"}),
        ({"FLUX_TASK_LOCAL_ID": "1"}, {**STEP, "SLURM_LOCALID": "2"}),
    ],
    ids=["torchrun, mpirun", "torchrun, srun", "hydra, srun", "flux, srun"],
)
def test_the_inner_launcher_wins_in_either_order(pair, flipped):
    outer, inner = pair[::-1] if flipped else pair
    wrapper = launch({}, "-c", PRINT_RANK)
    done = run("-c", launch(inner, "-c", wrapper), env=outer)
    assert done.stdout == ("1\n" if flipped else "2\n"), done.stderr


@needs.linux
def test_a_daemon_is_known_by_name_when_it_passes_every_variable_on(tmp_path):
    (tmp_path / "slurmstepd").symlink_to("/bin/sh")
    script = 'LOCAL_RANK=0 TORCHELASTIC_RUN_ID=x SLURM_LOCALID=3 "$0" -c "$1"; :'
    command = [str(tmp_path / "slurmstepd"), "-c", script, sys.executable, PRINT_RANK]
    done = run("-c", f"import subprocess; subprocess.run({command!r})")
    assert done.stdout == "3\n", done.stderr


@needs.linux
def test_a_rank_set_by_this_process_is_the_innermost():
    code = f"import lazyaccel; os.environ[{OPEN_MPI!r}] = '4'; show(lazyaccel.local_rank())"
    assert shown(code, env=torchrun(1)) == 4
