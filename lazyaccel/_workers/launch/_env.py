"""Deals the visible devices out to ranks."""

import operator
import os
import warnings

from ..._detect import registry
from ..._detect.choice import OVERRIDE_VARIABLE, is_built
from ..._detect.queries import default_backend, first_accelerator
from ..._errors import LazyAccelError
from ..._words import counted
from . import _mark, _virtual
from ._launchers import TORCHRUN
from ._mask import in_order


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
    """
    rank, per_worker = whole("rank", rank, least=0), whole("per_worker", per_worker, least=1)
    name = meant(backend)
    if name is None:
        return {}
    masks = deal(name, rank, per_worker, share, keep_peers)
    if not (masks and virtual_rank):
        return masks
    # The worker now has a rank, so its own pin() needs the mark.
    truth = {**os.environ, TORCHRUN.variable: str(rank)}
    mark = _mark.as_variable(name, rank, masks, per_worker, truth)
    return {**masks, **_virtual.applied(truth, per_worker), **mark}


def pinned_env(rank: int, *, backend: str | None = None, per_worker: int = 1) -> dict[str, str]:
    """`worker_env`, with the mark that makes the worker's own `pin()` change nothing."""
    masks = worker_env(rank, backend=backend, per_worker=per_worker)
    if not masks or (name := meant(backend)) is None:
        return {}
    truth = _virtual.undone(os.environ)
    return {**masks, **_mark.as_variable(name, int(rank), masks, int(per_worker), truth)}


def deal(
    name: str,
    rank: int,
    per_worker: int,
    share: bool = False,
    keep_peers: bool = False,
    *,
    own_only: bool = False,
) -> dict[str, str]:
    """The masks for a rank. With `own_only`, it gets none of this process's peers' devices."""
    found = registry.inventory(name)
    if found.state in ("unknown", "broken"):
        raise LazyAccelError(
            f"cannot give rank {rank} its own {name} device, because {found.reason}. "
            "Run `lazyaccel doctor` to see what to do."
        )
    visible = found.visible
    if not visible:
        return {}
    count = len(_mark.without_peers(visible) if own_only else visible)
    workers = count // per_worker
    first = rank % max(workers, 1) * per_worker
    rotated = visible[first:] + visible[:first]
    variables = in_order(name, rotated if keep_peers else rotated[:per_worker])
    if variables and (workers == 0 or (rank >= workers and not share)):
        seen = counted(count, f"{name} device")
        seen += " can be seen" if count == len(visible) else " can be used, the rest being peers'"
        seen += f" ({found.reason})" if found.reason else ""
        if workers == 0:
            raise LazyAccelError(f"each worker needs {per_worker} devices, but only {seen}.")
        raise LazyAccelError(
            f"no device is left for rank {rank}: {seen}, enough for {counted(workers, 'worker')} "
            f"with {per_worker} each. Start fewer workers on this node, or let them share devices "
            "with share=True (`lazyaccel exec --share`)."
        )
    return variables


def meant(backend: str | None, stacklevel: int = 3) -> str | None:
    """The backend whose devices are dealt out. Not knowing is told apart from having none."""
    if backend is not None:
        return None if backend == registry.CPU else registry.check_name(backend)
    name = default_backend()
    if os.environ.get(OVERRIDE_VARIABLE):
        return name
    if name is not None and registry.get(name).last_resort:
        # It has no mask, and its devices are a vendor's GPUs again, which do.
        return first_accelerator() or name
    if name is None:
        for each in registry.backends():
            if registry.get(each).last_resort or not registry.get(each).masks:
                continue
            if is_built(each) and (found := registry.inventory(each)).state == "unknown":
                message = f"workers get no {each} device of their own, because {found.reason}"
                warnings.warn(message, RuntimeWarning, stacklevel=stacklevel)
    return name


def whole(name: str, value: int, *, least: int) -> int:
    """`value` as a plain int. NumPy's integers pass; a bool, or a variable's text, does not."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or operator.index(value) < least:
        raise ValueError(f"{name} must be an integer, {least} or more, not {value!r}")
    return operator.index(value)
