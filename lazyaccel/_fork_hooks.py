"""The one effect of importing lazyaccel. The tracker itself loads only at the first fork."""

import os

from ._host import no_fork

POLICY_VARIABLE = "LAZYACCEL_ON_FORK"


def _before_fork() -> None:
    # Threads vanish at a fork, and a poisoned child can look clean, so look while we still can.
    with no_fork:
        from . import _tracker
    _tracker.look()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)

if os.environ.get(POLICY_VARIABLE):
    from ._fork import adopt_policy

    adopt_policy(POLICY_VARIABLE)
