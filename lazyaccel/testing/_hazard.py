"""A hazard to test one's own fork guard with."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from .._detect import registry
from .._fork.tracker import tracker
from .._host import hints


@contextmanager
def simulate_hazard(backend: str, *, inherited: bool = False) -> Iterator[None]:
    """Act as if the backend's runtime had started here, or if `inherited`, before a fork.

    A child forked in the block is in a bad fork. It never hides a real hazard, and starts nothing.

    Raises:
        ValueError: The backend is unknown.
    """
    stage: hints.Stage = "inherited" if inherited else "started"
    hazard = (registry.check_name(backend), stage, os.getpid())
    tracker.added.append(hazard)
    try:
        yield
    finally:
        tracker.added.remove(hazard)
