"""The pytest plugin: a `requires_accelerator` marker and a `simulate` fixture.

pytest loads it in every project, so it looks at nothing until a test uses one of them.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import pytest

from .. import testing

_MARKER = "requires_accelerator"


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        f"{_MARKER}(backend=None, count=1): skip unless this process can see that many devices",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    for marker in list(item.iter_markers(_MARKER)):
        try:
            reason = _why_not(*marker.args, **marker.kwargs)
        except (TypeError, ValueError) as error:
            raise pytest.fail.Exception(f"bad {_MARKER} marker: {error}", pytrace=False) from None
        if reason:  # A marker, unlike pytest.skip(), is reported at the test's own line.
            item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture
def simulate() -> Iterator[Callable[..., None]]:
    """Call it as you would `lazyaccel.testing.simulate`; the machine lasts until the test ends."""
    with ExitStack() as machines:

        def enter(*snapshot: Any, **options: Any) -> None:
            machines.enter_context(testing.simulate(*snapshot, **options))

        yield enter


def _why_not(backend: str | None = None, count: int = 1) -> str | None:
    if type(count) is not int or count < 1:
        raise ValueError(f"count must be a positive integer, not {count!r}")
    from .._detect.queries import device_count, probe

    found = device_count(backend)
    if found >= count:
        return None
    reason = f"needs {count} {backend or 'accelerator'} device{'s' * (count > 1)}, found {found}"
    return f"{reason}: {probe(backend).reason}" if backend and not found else reason
