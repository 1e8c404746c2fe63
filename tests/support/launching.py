"""What the tests of ranks, pinning and `lazyaccel exec` have in common."""

import os
import sys
from unittest import mock

import pytest

MASK = "CUDA_VISIBLE_DEVICES"
EXEC = (sys.executable, "-m", "lazyaccel", "exec")

# The variables of a task of `srun -n 4 --gres=gpu:8`, but for its rank.
STEP = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_GPUS_ON_NODE": "8"}
BATCH_SCRIPT = {"SLURM_JOB_ID": "7", "SLURM_LOCALID": "0", "SLURM_PROCID": "0"}


@pytest.fixture(name="environ", autouse=True)
def restored_environ(machine):
    """os.environ on an empty machine, put back afterwards: pin() writes past monkeypatch."""
    with mock.patch.dict(os.environ):
        yield os.environ


def torchrun(rank):
    return {"LOCAL_RANK": str(rank), "TORCHELASTIC_RUN_ID": "none"}
