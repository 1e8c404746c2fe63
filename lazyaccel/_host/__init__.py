"""The only code that touches the outside: files, this process and child processes."""

import os
from _thread import RLock


class _ForkLock:
    """Held around work that a forked child must not inherit half done.

    That is above all a late import: a child that inherits a module's import lock from another
    thread waits for it for ever. Never hold it around a user's code, or while waiting.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = RLock()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        try:
            self._lock.release()
        except RuntimeError:  # hold() gave up, or a fork has reset the lock since
            pass

    def hold(self) -> None:
        # Bounded, because an import that is stuck must not stop every fork as well.
        self._lock.acquire(timeout=5)


no_fork = _ForkLock()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=no_fork.hold, after_in_parent=no_fork.__exit__, after_in_child=no_fork.reset
    )
