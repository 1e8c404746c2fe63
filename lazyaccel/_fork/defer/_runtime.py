"""What an adapter works with: a runtime that has not started, and ways to speak for it."""

import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from inspect import isfunction, isroutine, signature, unwrap
from typing import Any

from ..._backends import CATALOGUE
from ..._detect import registry
from ..._host import concluded, root
from ..._host.process import Process
from ..._records import Build, Device
from ..tracker import tracker
from ._intercept import Interception, listeners

# The questions that the frameworks never got, by machine. Later code may count on their effects.
_skipped: dict[tuple[str, Interception], Callable[[], object]] = {}
_thread = threading.local()


class UnknownError(Exception):
    """There is no exact answer, so the question goes to the framework."""


class Runtime:
    def __init__(self, name: str, toolkit: str | None = None) -> None:
        """`toolkit` is the version that the framework was built with."""
        self.name, self.toolkit = name, toolkit
        self._has_started = False

    def has_started(self) -> bool:
        """Whether anyone has tried to start it, here or before a fork."""
        if not self._has_started:
            sign = tracker.look(self.name, added=False).get(self.name)
            self._has_started = sign is not None and sign.stage != "uncertain"
        return self._has_started

    def is_loaded(self) -> bool:
        return bool(Process().libraries(*CATALOGUE[self.name].libraries))

    def visible(self) -> tuple[Device, ...]:
        """The devices that the driver shows under the present masks."""
        return _visible(self.name)

    def count(self) -> int:
        """How many devices the runtime would have: none, if it could not start."""
        described = _described(self.name, self.toolkit)
        if described is None and not root():  # Only a simulated machine is no more than its files.
            raise UnknownError
        return len(self.visible() if described is None else described)

    def properties(self, index: object) -> Mapping[str, Any]:
        """What the runtime would say of a device. A bad index is the framework's to refuse."""
        described = _described(self.name, self.toolkit) or ()
        if type(index) is not int or not 0 <= index < len(described):
            raise UnknownError
        return described[index]

    def current_device(self) -> int:
        if not self.count():
            raise UnknownError
        return 0  # Choosing another starts the runtime.

    def answer(
        self, owner: object, name: str, answer: Callable[..., object], *, starts: bool = True
    ) -> None:
        """Until the start, have `answer` take the calls of one of a framework's functions.

        One that is missing, is a mock, or has other parameters than `answer`, is left alone.
        `starts` says whether the framework's own would have started the runtime.
        """

        def handle(question: Interception, *arguments: object, **named: object) -> object:
            ask_framework = partial(question.original, *arguments, **named)
            if self.has_started():
                question.end()
            elif not hasattr(_thread, "is_using"):
                # A bad call is left to the framework too, as is a helper of its own that has gone.
                with suppress(UnknownError, TypeError, AttributeError):
                    result = answer(*arguments, **named)
                    if starts:
                        _skipped.setdefault((root(), question), ask_framework)
                        for listener in listeners:
                            listener()
                    return result
            return ask_framework()

        function = getattr(owner, name, None)
        if isroutine(function) and _fits(answer, function):
            Interception(owner, name, handle)

    def use(self, owner: object, name: str, after: Collection[str] | None = None) -> None:
        """Mark a function that takes for granted that questions, or those in `after`, start it."""

        def handle(use: Interception, *arguments: object, **named: object) -> object:
            catch_up(after)
            if self.has_started():
                use.end()
            with _using():
                return use.original(*arguments, **named)

        if isroutine(getattr(owner, name, None)):
            Interception(owner, name, handle)


def catch_up(names: Collection[str] | None = None) -> None:
    """Put the skipped questions, or those with these names, to their frameworks after all."""
    if hasattr(_thread, "is_using"):
        return
    for (machine, question), ask_framework in list(_skipped.items()):
        # What a simulated machine was asked ends with it.
        if machine in ("", root()) and (names is None or question.name in names):
            with _using(), suppress(Exception):  # The use that follows has the better error.
                ask_framework()
            _skipped.pop((machine, question), None)


@contextmanager
def _using() -> Iterator[None]:
    """Meanwhile, this thread's questions go to the frameworks."""
    is_nested, _thread.is_using = hasattr(_thread, "is_using"), True
    try:
        yield
    finally:
        if not is_nested:
            del _thread.is_using


def _fits(ours: Callable[..., object], theirs: Callable[..., object]) -> bool:
    if not isfunction(unwrap(theirs)):  # Native code shows no parameters.
        return True
    return list(signature(ours).parameters) == list(signature(theirs).parameters)


@concluded
def _visible(name: str) -> tuple[Device, ...]:
    found = registry.inventory(name)
    if found.state in ("unknown", "broken"):
        raise UnknownError
    return found.visible


@concluded
def _described(name: str, toolkit: str | None) -> tuple[Mapping[str, Any], ...] | None:
    backend, visible = registry.get(name), _visible(name)
    build = Build("", name, toolkit, archs=())  # A runtime starts even where no kernel would run.
    if not visible or backend.objection(registry.inventory(name), build):
        return ()
    return backend.properties(visible)
