"""Confines this process to its rank's devices, while the runtime has yet to read the mask."""

import os
import warnings

from ..._detect import registry
from ..._errors import AlreadyInitializedError
from ..._fork.policy import describe
from ..._fork.tracker import tracker
from . import _mark, _rank, _slurm
from ._env import meant, whole, worker_env


def pin(
    rank: int | None = None,
    *,
    backend: str | None = None,
    per_worker: int = 1,
    share: bool = False,
) -> None:
    """Apply `worker_env(rank)` to this process, which then uses device 0.

    `rank` defaults to `local_rank()`. Nothing changes with no launcher, with no accelerator, or
    when lazyaccel or the scheduler has already pinned this process.

    Raises:
        AlreadyInitializedError: The runtime has started, and would ignore the mask.
        LazyAccelError: No device is left for this rank.
    """
    if unpinned := _unpinned(rank, backend, per_worker):
        name, rank = unpinned
        _require_unstarted(name, rank)
        os.environ.update(pinned_env(rank, backend=name, per_worker=per_worker, share=share))


def pin_before_exec(backend: str | None, per_worker: int, share: bool) -> None:
    """`pin()`, for a process that is about to be replaced along with whatever it has started."""
    if unpinned := _unpinned(None, backend, per_worker):
        name, rank = unpinned
        os.environ.update(pinned_env(rank, backend=name, per_worker=per_worker, share=share))


def pinned_env(
    rank: int, *, backend: str | None = None, per_worker: int = 1, share: bool = False
) -> dict[str, str]:
    """`worker_env`, with the mark that makes the worker's own `pin()` change nothing."""
    masks = worker_env(rank, backend=backend, per_worker=per_worker, share=share)
    name = meant(backend) if masks else None
    return {**masks, **_mark.as_variable(name, int(rank), masks)} if name else {}


def _unpinned(given: int | None, backend: str | None, per_worker: int) -> tuple[str, int] | None:
    """The backend and the rank to pin, or None if there is nothing to do."""
    per_worker = whole("per_worker", per_worker, least=1)
    if backend is not None:
        registry.check_name(backend)
    rank = _rank.local_rank() if given is None else whole("rank", given, least=0)
    if rank is None or (name := meant(backend, stacklevel=4)) is None:
        return None
    mark = _mark.in_force(name)
    if mark and _covers(mark, given, per_worker):
        if given not in (None, mark.rank):
            _warn(f"pin({rank}) changes nothing: this process is pinned as rank {mark.rank}.")
    elif not _slurm_has_bound(name, given, per_worker):
        return name, rank
    worker_env(0, backend=name, per_worker=per_worker)  # Raises if it was left too few devices.
    return None


def _covers(mark: _mark.Mark, given: int | None, per_worker: int) -> bool:
    """Whether an earlier pin was this worker's own, not that of a launcher's whole group."""
    if mark.pid == os.getpid():
        return True
    if mark.launch != _mark.launch():
        return False
    if given is None and os.environ.get(_rank.TORCHRUN.variable) == mark.local_rank:
        return True
    # A descendant that names a rank is one of several workers, unless nothing is left to divide.
    visible = len(registry.inventory(mark.backend).visible)
    return given in (None, mark.rank) and visible <= per_worker


def _slurm_has_bound(name: str, given: int | None, per_worker: int) -> bool:
    """Whether the visible devices are this worker's own, not those of the whole step."""
    if _rank.innermost() is not _rank.SLURM or given not in (None, _rank.local_rank()):
        return False
    found = registry.inventory(name)
    if _slurm.binds(len(found.visible), per_worker):
        # The task may have workers of its own, and one of their ranks is bound to equal its own.
        has_own_rank = given is not None or _rank.TORCHRUN.variable in os.environ
        return len(found.visible) <= per_worker or not has_own_rank or _slurm.is_this_process()
    # A site's prolog or wrapper binds without a word: the mask names one worker's part of more.
    if len(found.visible) != per_worker:
        return False
    masks = worker_env(0, backend=name, per_worker=per_worker)
    is_exact = any(os.environ.get(variable) == value for variable, value in masks.items())
    return is_exact and (_slurm.devices_in_step() or len(found.devices)) > per_worker


def _require_unstarted(name: str, rank: int) -> None:
    stages = [sign.stage for sign in tracker.look(name).values()]
    if not stages:
        return
    culprit = describe(tracker.hazards(name))
    effect = "so it would ignore a new mask, and every worker would land on the same device"
    if stages == ["uncertain"]:
        _warn(
            f"the {name} runtime may have started before rank {rank} was pinned. If so, it will "
            f"ignore the new mask, and every worker will land on the same device:\n{culprit}"
        )
    elif stages == ["inherited"]:
        raise AlreadyInitializedError(
            f"too late to pin rank {rank}: this process was forked after the {name} runtime "
            f"started, {effect}:\n{culprit}\n"
            'Fork before that, or start workers with the "spawn" method.'
        )
    else:
        raise AlreadyInitializedError(
            f"too late to pin rank {rank}: the {name} runtime has already read its mask, "
            f"{effect}:\n{culprit}\nCall pin() before that, or set the mask before Python "
            "starts, with `lazyaccel exec` or lazyaccel.worker_env()."
        )


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=4)  # pin()'s caller
