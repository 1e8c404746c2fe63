"""What users' own tests import: another machine, a fork hazard, and the import check."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from .._backends import registry
from .._fork.tracker import tracker
from .._host.guest import hints
from .._tools.snapshots import simulate
from .._words import plain

__all__ = ["assert_import_clean", "simulate", "simulate_hazard"]


@contextmanager
def simulate_hazard(backend: str, *, inherited: bool = False) -> Iterator[None]:
    """Act as if the backend's runtime had started here, or if `inherited`, before a fork.

    A child forked in the block is in a bad fork. It never hides a real hazard, and starts nothing.

    Raises:
        ValueError: The backend is unknown.

    Example:
        >>> with simulate_hazard("cuda"):
        ...     lazyaccel.is_fork_safe()
        False
    """
    stage: hints.Stage = "inherited" if inherited else "started"
    hazard = (registry.check_name(backend), stage, os.getpid())
    tracker.added.append(hazard)
    try:
        yield
    finally:
        tracker.added.remove(hazard)


def assert_import_clean(
    *modules: str, strict: bool = False, timeout: float | None = None, defer: bool = False
) -> None:
    """Import each module in a fresh child, and raise AssertionError unless none starts a runtime.

    An import that could not be checked fails too, and with `strict` so does output to stdout.
    With `defer`, it runs under `lazyaccel.defer()`, and must not need a started driver either.
    `timeout` is in seconds for each import, by default 120. It needs no GPU.

    Example:
        >>> assert_import_clean("json", "csv", strict=True)
    """
    from .._tools.culprits.check_import import check_import, check_name
    from .._tools.culprits.check_import_report import describe

    __tracebackhide__ = True  # pytest shows the caller's line instead.
    if not modules:
        raise TypeError("assert_import_clean needs the name of at least one module")
    checks = [
        check_import(module, timeout=timeout, defer=defer)
        for module in list(map(check_name, modules))
    ]
    faults = [describe(check, strict=strict) for check in checks if check.exit_code(strict=strict)]
    if faults:
        raise AssertionError("\n".join(map(plain, "\n".join(faults).split("\n"))))
