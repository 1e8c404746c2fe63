"""Gives each rank of a launcher its own devices, by writing the vendor's mask."""

import operator
import os
import sys
import warnings
from collections.abc import Mapping

from .._backends import registry
from .._detect import (
    OVERRIDE_VARIABLE,
    default_backend,
    device_type,
    devices,
    first_accelerator,
    is_built,
)
from .._errors import AlreadyInitializedError, LazyAccelError
from .._fork.advice import remedy
from .._fork.policy import describe
from .._fork.tracker import tracker
from .._host import pci
from .._host.cache import cached_until_variables_change
from .._host.guest import swallow
from .._records import Device, Inventory
from .._words import counted
from . import ranks
from .marks import Mark, launch_digest, mark_in_force, mark_variable, without_peers
from .masks import in_order
from .ranks import FLUX, SLURM, TORCHRUN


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

    Example:
        >>> lazyaccel.pin()  # in rank 2 of a torchrun
        >>> os.environ["CUDA_VISIBLE_DEVICES"]
        '2'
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
    per_worker = checked_integer("per_worker", per_worker, least=1)
    if backend is not None:
        backend_to_pin(backend)  # A misspelt name is an error with no launcher too.
    rank = ranks.local_rank() if given is None else checked_integer("rank", given, least=0)
    if rank is None or (name := backend_to_pin(backend, stacklevel=4)) is None:
        return
    true_env = ranks.with_true_rank(os.environ)
    mark = mark_in_force(name)
    if mark and not _covers(mark, given, per_worker, true_env):
        mark = None
    if mark and given not in (None, mark.rank):
        _warn(f"pin({rank}) changes nothing: this process is pinned as rank {mark.rank}.")
    if mark or _scheduler_has_bound(name, given, per_worker, true_env):
        # This raises if it was left too few devices.
        if not _deal(name, 0, per_worker, own_only=True) or not virtual_rank:
            return
        rank, masks = (mark.rank, mark.masks) if mark else (rank, {})
        own = _own_count(name)
    else:
        if not will_exec:
            require_unstarted(name, f"pin rank {rank}", "pin")
        _notice_dead_devices(name)
        masks, own = _deal(name, rank, per_worker, share, keep_peers, own_only=True), per_worker
        if not masks:
            return
    if virtual_rank:
        if ranks.innermost(true_env) is None:
            true_env[TORCHRUN.variable] = str(rank)
        set_variables(ranks.virtual_variables(true_env, own))
    if masks:
        set_variables(masks | mark_variable(name, rank, masks, own, true_env))


def set_variables(variables: Mapping[str, str]) -> None:
    """Set them for this process, and for every worker that it starts from now on."""
    os.environ.update(variables)
    # A forkserver's workers get the variables that it began with. Once it is forgotten, the next
    # worker starts a new one, and the old one ends after its last worker.
    for package in ("multiprocessing", "multiprocess"):
        server = getattr(sys.modules.get(f"{package}.forkserver"), "_forkserver", None)
        if server and server._forkserver_pid is not None:
            with server._lock:
                os.close(server._forkserver_alive_fd)
                server._forkserver_pid = server._forkserver_alive_fd = None


def _own_count(name: str) -> int:
    return len(without_peers(registry.inventory(name).visible))


def _covers(mark: Mark, given: int | None, per_worker: int, true_env: dict[str, str]) -> bool:
    """Whether an earlier pin was this worker's own, not that of a launcher's whole group."""
    if mark.pid == os.getpid():
        return True
    if mark.launch != launch_digest(true_env):
        return False
    if given is None and true_env.get(TORCHRUN.variable) == mark.local_rank:
        return True
    # A descendant that names a rank is one of several workers, unless nothing is left to divide.
    return given in (None, mark.rank) and _own_count(mark.backend) <= per_worker


def _scheduler_has_bound(
    name: str, given: int | None, per_worker: int, true_env: dict[str, str]
) -> bool:
    """Whether the visible devices are this worker's own, not those of all the node's tasks."""
    launcher = ranks.innermost(true_env)
    if launcher not in (SLURM, FLUX) or given not in (None, ranks.local_rank()):
        return False
    found = registry.inventory(name)
    if launcher is SLURM and ranks.slurm_binds(len(found.visible), per_worker):
        # The task may have workers of its own, and one of their ranks is bound to equal its own.
        has_own_rank = given is not None or TORCHRUN.variable in true_env
        return len(found.visible) <= per_worker or not has_own_rank or ranks.is_slurm_task()
    # Flux and sites' wrappers bind without saying so. The sign is a mask of exactly one worker's
    # share, on a node that has more devices.
    is_masked = found.variables or len(found.devices) > per_worker
    if len(found.visible) != per_worker or not is_masked or found.cause == "mask-cut-short":
        return False
    in_step = ranks.devices_in_slurm_step() if launcher is SLURM else None
    return (in_step or len(found.devices)) > per_worker


def require_known(found: Inventory, aim: str, error: type[Exception] = LazyAccelError) -> None:
    if found.state in ("unknown", "broken"):
        raise error(
            f"cannot {aim}, because {found.reason}. Run `lazyaccel doctor` to see what to do."
        )


def require_unstarted(name: str, aim: str, function: str) -> None:
    """Raise if the runtime has read its mask, and warn if it may have."""
    stages = [sign.stage for sign in tracker.look(name).values()]
    if not stages:
        return
    culprit = describe(tracker.hazards(name))
    effect = "so it would ignore a new mask, and every worker would land on the same device"
    if stages == ["uncertain"]:
        _warn(
            f"the {name} runtime may have started already. If so, it is too late to {aim}: it "
            f"will ignore the new mask, and every worker will land on the same device:\n{culprit}",
            depth=1,
        )
    elif stages == ["inherited"]:
        raise AlreadyInitializedError(
            f"too late to {aim}: this process was forked after the {name} runtime "
            f"started, {effect}:\n{culprit}\n{remedy()}"
        )
    else:
        raise AlreadyInitializedError(
            f"too late to {aim}: the {name} runtime has already read its mask, "
            f"{effect}:\n{culprit}\nCall {function}() before that, or set the mask before Python "
            "starts, with `lazyaccel exec` or lazyaccel.worker_env()."
        )


def _warn(message: str, depth: int = 0) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=4 + depth)  # pin()'s caller


# Dealing the visible devices out to ranks.


def worker_env(
    rank: int,
    *,
    backend: str | None = None,
    per_worker: int = 1,
    share: bool = False,
    virtual_rank: bool = False,
    keep_peers: bool = False,
) -> dict[str, str]:
    """Return the variables that give a worker its own devices. Nothing is changed here.

    Rank 0 gets the first `per_worker` of the devices that this process can see, rank 1 the next,
    and so on. A rank for which none are left is an error, unless `share` lets the ranks wrap
    around. With no accelerator, or one that has no mask, there is nothing to set.

    `virtual_rank` also tells torch, Lightning and JAX that the worker's device is number 0, while
    its `local_rank()` gives `rank`. `keep_peers` leaves the other devices visible, after its own.

    Raises:
        LazyAccelError: No device is left for this rank, the devices cannot be told, or the
            vendor's mask cannot put them first.
        ValueError: An argument makes no sense.

    Example:
        >>> lazyaccel.worker_env(1, per_worker=2)
        {'CUDA_VISIBLE_DEVICES': '2,3'}
    """
    rank = checked_integer("rank", rank, least=0)
    per_worker = checked_integer("per_worker", per_worker, least=1)
    name = backend_to_pin(backend)
    if name is None:
        return {}
    _notice_dead_devices(name)
    masks = _deal(name, rank, per_worker, share, keep_peers)
    if not (masks and virtual_rank):
        return masks
    # The worker now has a rank, so its own pin() needs the mark.
    true_env = {**os.environ, TORCHRUN.variable: str(rank)}
    mark = mark_variable(name, rank, masks, per_worker, true_env)
    return {**masks, **ranks.virtual_variables(true_env, per_worker), **mark}


def pinned_envs(
    workers: int | None, backend: str | None, per_worker: int, share: bool
) -> list[dict[str, str]]:
    """Each pool worker's variables, with the mark that makes its own `pin()` change nothing.

    By default there are as many workers as the devices allow. With nothing to pin there are none.
    """
    name, per_worker = backend_to_pin(backend), checked_integer("per_worker", per_worker, least=1)
    if name is None or not worker_env(0, backend=name, per_worker=per_worker):
        return []
    places, true_env = len(_visible(name)[1]) // per_worker, ranks.with_true_rank(os.environ)
    if workers is not None and workers > places and not share:
        raise LazyAccelError(
            f"cannot pin {workers} workers with {per_worker} each: the visible devices are "
            f"enough for {places}. Lower max_workers, leave it out, or pass share=True."
        )
    dealt = (_deal(name, rank, per_worker, share) for rank in range(workers or places))
    return [
        masks | mark_variable(name, rank, masks, per_worker, true_env)
        for rank, masks in enumerate(dealt)
    ]


@cached_until_variables_change
def _notice_dead_devices(name: str) -> None:
    """Only the details show a device that cannot start. Later inventories then leave it out."""
    if registry.get(name).masks:
        registry.inventory(name, details=True, masked=False)


@cached_until_variables_change
def _visible(name: str) -> tuple[Inventory, tuple[Device, ...]]:
    """It is kept, or dealing to each of many ranks would go through all the devices."""
    found = registry.inventory(name)
    return found, found.visible


def _deal(
    name: str,
    rank: int,
    per_worker: int,
    share: bool = False,
    keep_peers: bool = False,
    *,
    own_only: bool = False,
) -> dict[str, str]:
    """The masks for a rank. With `own_only`, it gets none of this process's peers' devices."""
    found, visible = _visible(name)
    require_known(found, f"give rank {rank} its own {name} device")
    if not visible:
        return {}
    count = len(without_peers(visible) if own_only else visible)
    workers = count // per_worker
    first = rank % max(workers, 1) * per_worker
    own = visible[first : first + per_worker]
    variables = in_order(name, visible[first:] + visible[:first] if keep_peers else own)
    if not variables or rank < workers or (share and workers):
        return variables
    seen = counted(count, f"{name} device")
    seen += " can be seen" if count == len(visible) else " can be used, the rest being peers'"
    seen += f" ({found.reason})" if found.reason else ""
    if workers == 0:
        raise LazyAccelError(f"each worker needs {per_worker} devices, but only {seen}.")
    advice = "Start fewer workers on this node, or"
    if own_only and workers == 1 and len(found.devices) > len(visible):
        advice = (
            "This process is already pinned, as by worker_env(), and pin() would divide its "
            "devices a second time. Leave pin() out. If all ranks have this same mask, widen it or"
        )
    raise LazyAccelError(
        f"no device is left for rank {rank}: {seen}, enough for {counted(workers, 'worker')} "
        f"with {per_worker} each. {advice} let the ranks share devices with share=True "
        "(`lazyaccel exec --share`)."
    )


def backend_to_pin(backend: str | None, stacklevel: int = 3) -> str | None:
    """The backend whose devices are dealt out. It warns if a backend's devices are unknown."""
    if backend is None:
        if (name := default_to_pin()) is None and (doubtful := undecided_backend()):
            reason = registry.inventory(doubtful).reason
            message = f"workers get no {doubtful} device of their own, because {reason}"
            warnings.warn(message, RuntimeWarning, stacklevel=stacklevel)
        return name
    if backend == registry.CPU:
        return None
    if not _visible(registry.check_name(backend))[0].devices:
        meant = default_backend(masked=False)
        if meant not in (None, backend) and device_type(meant) == backend:
            raise LazyAccelError(
                f'there is no {backend} device here. "{backend}" is only torch\'s name for the '
                f'{meant} devices: pass backend="{meant}", or leave it out.'
            )
    return backend


@cached_until_variables_change
def default_to_pin() -> str | None:
    name = default_backend()
    if name and registry.get(name).last_resort and not os.environ.get(OVERRIDE_VARIABLE):
        # OpenCL has no mask, but its devices are usually some vendor's GPUs, which have one.
        return first_accelerator() or name
    return name


def undecided_backend() -> str | None:
    """A backend that a package might use and a mask could pin, but whose devices are unknown."""
    for name in () if os.environ.get(OVERRIDE_VARIABLE) else registry.backends():
        can_be_pinned = registry.get(name).masks and not registry.get(name).last_resort
        if can_be_pinned and is_built(name) and registry.inventory(name).state == "unknown":
            return name
    return None


def checked_integer(name: str, value: int, *, least: int) -> int:
    """`value` as a plain int. NumPy's integers pass; a bool, or a variable's text, does not."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or operator.index(value) < least:
        raise ValueError(f"{name} must be an integer, {least} or more, not {value!r}")
    return operator.index(value)


# Binding to CPUs.


def bind_cpus(backend: str | None = None) -> str | None:
    """Narrow the allowed CPUs to those near its own devices, or return why it cannot be.

    With no device, or a single node, there is nothing to be near to, and nothing to report.
    """
    found = without_peers(devices(backend, details=False))
    if not found or found[0].backend == "cpu":
        return None
    if sys.platform != "linux":
        return "this system has no CPU affinity"
    if pci.numa_node_count() == 1:
        return None
    if any(device.pci_address is None for device in found):  # The driver may know their order.
        found = without_peers(devices(backend))
    if not found or any(device.cpus is None for device in found):
        return "the CPUs near the device are not known"
    near = os.sched_getaffinity(0) & {cpu for device in found for cpu in device.cpus or ()}
    if not near:
        return (
            "none of the CPUs allowed to this process is near the device. If the launcher bound "
            "it, turn that off (mpirun --bind-to none, srun --cpu-bind=none)"
        )
    try:
        os.sched_setaffinity(0, near)
    except OSError as error:  # A sandbox may forbid it.
        swallow(error, strict=True)
        return f"the system refused: {error.strerror}"
    return None
