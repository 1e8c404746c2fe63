"""lazyaccel's pytest plugin: a `requires_accelerator` marker and a `simulate` fixture.

pytest loads it in every project that has lazyaccel installed. It lies outside the package so that
a suite which uses neither one never imports lazyaccel, and so never gains its fork hook.

PYTEST_DONT_REWRITE: pytest would otherwise warn if it is started after this import.
"""

from __future__ import annotations  # pytest 6 has no pytest.Config.

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import pytest

_MARKER = "requires_accelerator"
_HELP = f"{_MARKER}(backend=None, count=1): skip unless this process can see that many devices"


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", _HELP)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    markers = list(item.iter_markers(_MARKER))
    if not markers or _is_the_projects_own(item.config):
        return
    for marker in markers:
        request = _as_ours(*marker.args, **marker.kwargs)
        if request and (reason := _why_not(*request)):
            # A marker, unlike pytest.skip(), is reported at the test's own line.
            item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture
def simulate() -> Iterator[Callable[..., None]]:
    """Call it as you would `lazyaccel.testing.simulate`; the machine lasts until the test ends."""
    from lazyaccel import testing

    with ExitStack() as machines:

        def enter(*snapshot: Any, **options: Any) -> None:
            machines.enter_context(testing.simulate(*snapshot, **options))

        yield enter


def _is_the_projects_own(config: pytest.Config) -> bool:
    """Whether anyone else has registered a marker of this name, in any of pytest's ways."""
    others = (line for line in config.getini("markers") if line != _HELP)
    return any(re.match(rf"\s*{_MARKER}\s*([(:]|$)", line) for line in others)


def _as_ours(*arguments: object, **options: object) -> tuple[str | None, int] | None:
    """The backend and the count; or None if the arguments are meant for another marker."""
    given = dict(zip(("backend", "count"), arguments, strict=False), **options)
    if len(given) < len(arguments) + len(options):  # There are too many, or one is given twice.
        return None
    backend, count = given.pop("backend", None), given.pop("count", 1)
    if given or type(count) is not int or count < 1 or not isinstance(backend, str | None):
        return None
    import lazyaccel

    return (backend, count) if backend in (None, "cpu") or backend in lazyaccel.backends() else None


def _why_not(backend: str | None, count: int) -> str | None:
    import lazyaccel

    found = lazyaccel.device_count(backend)
    if found >= count:
        return None
    reason = f"needs {count} {backend or 'accelerator'} device{'s' * (count > 1)}, found {found}"
    return f"{reason}: {lazyaccel.probe(backend).reason}" if backend and not found else reason
