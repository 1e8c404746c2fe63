"""Confines this process to its rank's devices, while the runtime has yet to read the mask."""

import os
import warnings

from ..._detect import registry
from ..._errors import AlreadyInitializedError
from ..._fork.policy import describe
from ..._fork.tracker import tracker
from . import _mark, _rank, _slurm, _virtual
from ._env import deal, meant, whole
from ._launchers import FLUX, SLURM, TORCHRUN


def pin(
    rank: int | None = None,
    *,
    backend: str | None = None,
    per_worker: int = 1,
    share: bool = False,
    virtual_rank: bool = False,
    keep_peers: bool = False,
) -> None:
    """Apply `worker_env(rank)` to this process, which then uses device 0.

    `rank` defaults to `local_rank()`. Nothing changes with no launcher or no accelerator. When
    lazyaccel or the scheduler has already pinned this process, only `virtual_rank` has an effect.

    Raises:
        AlreadyInitializedError: The runtime has started, and would ignore the mask.
        LazyAccelError: No device is left for this rank.
    """
    pin_process(rank, backend, per_worker, share, virtual_rank, keep_peers, will_exec=False)


def pin_process(
    given: int | None,
    backend: str | None,
    per_worker: int,
    share: bool,
    virtual_rank: bool,
    keep_peers: bool,
    *,
    will_exec: bool,
) -> None:
    """`pin()`. A process that `will_exec` is replaced along with whatever it has started."""
    per_worker = whole("per_worker", per_worker, least=1)
    if backend is not None:
        meant(backend)  # A misspelt name is an error with no launcher too.
    rank = _rank.local_rank() if given is None else whole("rank", given, least=0)
    if rank is None or (name := meant(backend, stacklevel=4)) is None:
        return
    truth = _virtual.undone(os.environ)
    mark = _mark.in_force(name)
    if mark and not _covers(mark, given, per_worker, truth):
        mark = None
    if mark and given not in (None, mark.rank):
        _warn(f"pin({rank}) changes nothing: this process is pinned as rank {mark.rank}.")
    if mark or _scheduler_has_bound(name, given, per_worker, truth):
        # This raises if it was left too few devices.
        if not deal(name, 0, per_worker, own_only=True) or not virtual_rank:
            return
        rank, masks, own = (mark.rank, mark.masks, _own(name)) if mark else (rank, {}, _own(name))
    else:
        if not will_exec:
            _require_unstarted(name, rank)
        masks, own = deal(name, rank, per_worker, share, keep_peers, own_only=True), per_worker
        if not masks:
            return
    if virtual_rank:
        if _rank.innermost(truth) is None:
            truth[TORCHRUN.variable] = str(rank)
        os.environ.update(_virtual.applied(truth, own))
    if masks:
        os.environ.update(masks, **_mark.as_variable(name, rank, masks, own, truth))


def _own(name: str) -> int:
    return len(_mark.without_peers(registry.inventory(name).visible))


def _covers(mark: _mark.Mark, given: int | None, per_worker: int, truth: dict[str, str]) -> bool:
    """Whether an earlier pin was this worker's own, not that of a launcher's whole group."""
    if mark.pid == os.getpid():
        return True
    if mark.launch != _mark.launch(truth):
        return False
    if given is None and truth.get(TORCHRUN.variable) == mark.local_rank:
        return True
    # A descendant that names a rank is one of several workers, unless nothing is left to divide.
    return given in (None, mark.rank) and _own(mark.backend) <= per_worker


def _scheduler_has_bound(
    name: str, given: int | None, per_worker: int, truth: dict[str, str]
) -> bool:
    """Whether the visible devices are this worker's own, not those of all the node's tasks."""
    launcher = _rank.innermost(truth)
    if launcher not in (SLURM, FLUX) or given not in (None, _rank.local_rank()):
        return False
    found = registry.inventory(name)
    if launcher is SLURM and _slurm.binds(len(found.visible), per_worker):
        # The task may have workers of its own, and one of their ranks is bound to equal its own.
        has_own_rank = given is not None or TORCHRUN.variable in truth
        return len(found.visible) <= per_worker or not has_own_rank or _slurm.is_this_process()
    # Flux, or a site's wrapper, binds without a word: the mask names one worker's part of more.
    if len(found.visible) != per_worker:
        return False
    masks = deal(name, 0, per_worker)
    is_exact = any(os.environ.get(variable) == value for variable, value in masks.items())
    in_step = _slurm.devices_in_step() if launcher is SLURM else None
    return is_exact and (in_step or len(found.devices)) > per_worker


def _require_unstarted(name: str, rank: int) -> None:
    stages = [sign.stage for sign in tracker.look(name).values()]
    if not stages:
        return
    culprit = describe(tracker.hazards(name))
    effect = "so it would ignore a new mask, and every worker would land on the same device"
    if stages == ["uncertain"]:
        _warn(
            f"the {name} runtime may have started before rank {rank} was pinned. If so, it will "
            f"ignore the new mask, and every worker will land on the same device:\n{culprit}",
            depth=1,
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


def _warn(message: str, depth: int = 0) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=4 + depth)  # pin()'s caller
