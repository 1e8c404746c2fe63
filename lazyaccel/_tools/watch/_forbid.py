"""A block in which no runtime may start."""

from collections.abc import Iterator
from contextlib import contextmanager
from traceback import StackSummary

from ..._errors import ForbiddenInitError
from ..._fork import stacks
from ..._fork.tracker import tracker
from ..._records import Sign
from ._watcher import watcher

_PROGRESS = {"uncertain": 1, "failed": 2, "started": 3, "inherited": 3}


@contextmanager
def forbid_init() -> Iterator[None]:
    """Raise ForbiddenInitError on leaving the block if any thread started a runtime meanwhile.

    The start itself is not stopped. A runtime that had started before the block is no fault.
    """
    block, holder = stacks.capture(), object()
    watcher.begin(holder)
    try:
        before = tracker.look()
        origins = dict(tracker.origins)
        try:
            yield
        except Exception:  # Whoever catches that one must not lose this.
            _check(before, origins, block)
            raise
        _check(before, origins, block)
    finally:
        watcher.end(holder)


def _check(before: dict[str, Sign], origins: dict[str, StackSummary], block: StackSummary) -> None:
    lines, is_certain = [], False
    for name, sign in tracker.look().items():
        earlier = before.get(name)
        if earlier and (sign.stage == "inherited" or _progress(sign) <= _progress(earlier)):
            continue
        origin = tracker.origins.get(name)
        lines.append(f"  {name}: {sign.evidence}")
        if origin is None or origin is origins.get(name):
            lines.append(f"    started somewhere in the block at {stacks.blame(block)}")
        else:
            lines += stacks.account(origin)
        is_certain = is_certain or sign.stage != "uncertain"
    if lines:
        verb = "was" if is_certain else "may have been"
        raise ForbiddenInitError(
            f"a device runtime {verb} started inside forbid_init(), so forking is no longer "
            "safe:\n" + "\n".join(lines) + "\nMove that call to where the device is first "
            "needed, or ask lazyaccel instead, which starts nothing."
        )


def _progress(sign: Sign) -> int:
    return _PROGRESS[sign.stage]
