"""Has a copy of this process answer a package's questions, and keeps the answers.

package's function --> Question.put --> a kept Outcome? --no--> a copy calls the function
                            |                 |                     |          |
                  a runtime has started       +<------ Outcome -----+     no sound answer
                            |                 v                                |
                            |      the answer is returned, and                 |
                            |      the call becomes a debt of the Package      |
                            v                 :                                |
real use -----------> let_through <-----------:--------------------------------+
                            |                 :
              starts.before, catch_up() <.....:  makes the owed calls, for their effects
                            |
              the call itself, starts.after, and Package.end() gives the functions back
"""

import ctypes
import os
import sys
from _thread import RLock, get_ident
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from itertools import compress, count
from typing import Any

from .._backends import registry
from .._backends.catalogue import CATALOGUE
from .._child import timeout
from .._fork.stacks import capture
from .._fork.tracker import tracker
from .._host import cache, files
from .._host.forks import after_fork
from .._host.guest import PACKAGE, VariableError, debug, swallow
from .._records import Sign
from . import _copy, _seal, starts
from ._copy import CopyError
from ._intercept import Interception, can_intercept
from ._likeness import Likeness
from ._table import Function, Row
from .copies import Outcome

Outcomes = dict[tuple[str, Hashable], Outcome]  # by question and arguments

#: Each is called with a question's name and its answer, when that may have spared a start.
listeners: list[Callable[[str, object], object]] = []
packages: list["Package"] = []

_passing: set[int] = set()  # the threads that are inside a call which was let through
_kept = cache.UntilRefresh()  # the Outcomes for each package, set of variables and state
_lock = RLock()  # Threads wait for one copy, where each would have made its own.


class Package:
    """The functions of one row, which are taken over until one of its runtimes starts."""

    def __init__(self, row: Row) -> None:
        self.row = row
        self.questions: dict[str, Question] = {}
        #: What the answers depend on beside variables, or None if they cannot be deferred now.
        self.state: Callable[[], Hashable] = lambda: ()
        #: Whether someone has replaced a function that the questions rest on.
        self.is_undermined: Callable[[], bool] = lambda: False
        #: Called when the runtime has started.
        self.on_end: list[Callable[[], object]] = []
        #: For a package that has a set-up of its own: whether it has run, and a way to defer it.
        self.is_set_up: Callable[[], bool] = lambda: False
        self.set_up: Callable[[], object] = lambda: None
        self.has_ended = False
        self.settings_made = 0  # Each of them may change an answer.
        self._debts: dict[files.Machine, dict[str, tuple[Callable[[], object], bool]]] = {}
        packages.append(self)

    def debts(self) -> dict[str, tuple[Callable[[], object], bool]]:
        """The calls that never ran here, and whose effects later code may count on."""
        return self._debts.setdefault(files.machine(), {})

    def owe(self, name: str, call: Callable[[], object], *, is_inherited: bool) -> None:
        """A call that takes memory on a device is not inherited, or each worker would take some."""
        self.debts().setdefault(name, (call, is_inherited))

    def install(self) -> None:
        for entry in self.row.questions:
            self.defer(entry)
        for name in self.row.starts:
            self.watch(name)

    def take(self, name: str, owner: object = None) -> Interception | None:
        """A function of the row's module, or of `owner`, if it can be taken over."""
        found, attribute = locate(self.row.module, name)
        owner = found if owner is None else owner
        if not can_intercept(getattr(owner, attribute, None)):
            return None
        interception = Interception(owner, attribute)
        self.on_end.append(interception.end)
        return interception

    def defer(self, entry: Function, owner: object = None) -> None:
        if function := self.take(entry.name, sys.modules[entry.module] if entry.module else owner):
            self.questions[entry.name] = question = Question(self, entry, function)
            function.begin(question.put)

    def watch(self, name: str) -> None:
        """Remember who calls it first, if that starts a runtime. Later calls cost nothing."""

        def first(function: Interception, args: Any, kwargs: Any) -> object:
            function.end()
            return function.original(*args, **kwargs)

        if taken := self.take(name):
            taken.begin(lambda *args, **kwargs: let_through(partial(first, taken, args, kwargs)))

    def start_before(self, name: str, owner: object = None) -> None:
        """Mark a function that counts on what the questions would have done."""

        def handle(function: Interception, /, *args: object, **kwargs: object) -> object:
            return let_through(partial(function.original, *args, **kwargs), catching_up=True)

        if taken := self.take(name, owner):
            taken.begin(partial(handle, taken))

    def is_mocked(self) -> bool:
        """Whether its answers may be a stand-in's, which lasts for who knows how long."""
        functions = (each.function for each in self.questions.values())
        return self.is_undermined() or any(each.is_displaced() for each in functions)

    def can_defer(self) -> bool:
        if self.has_ended or _passing or tracker.is_copy or self.state() is None:
            return False
        return not self.may_have_started()

    def may_have_started(self) -> bool:
        signs: dict[str, Sign] = {}
        for name in self.row.backends or (None,):
            signs.update(tracker.look(name, added=False))
        _end_the_started(signs)
        return bool(signs)

    def end(self) -> None:
        self.has_ended = True
        for callback in drain(self.on_end):
            callback()

    def ask_ahead(self) -> Iterator[tuple[tuple[str, Hashable], Outcome]]:
        """In a copy: the usual questions, since another start of the driver can take seconds."""
        devices = 0
        for name, question in self.questions.items():
            each = [(index,) for index in range(devices)]
            calls: Any = {"once": [()], "for each device": each, "for the first device": each[:1]}
            for args in calls.get(question.entry.ahead, ()):
                outcome = Outcome.of(partial(question.compute, *args))
                yield (name, _key(args, {})), outcome
                if question.entry.is_the_count and not outcome.traceback:
                    devices = outcome.load()


class Question:
    """One function whose answers come from a copy."""

    def __init__(self, package: Package, entry: Function, function: Interception) -> None:
        self.package, self.entry, self.function = package, entry, function
        self.name = f"{entry.module or package.row.module}:{entry.name}"
        #: Whether asking it here would have started the runtime.
        self.starts = True
        #: What the copy calls. An adapter may replace it with something that gives plain data.
        self.compute = function.original
        self._has_failed = False

    def put(self, /, *args: object, **kwargs: object) -> Any:
        """Return or raise what the package's own function would."""
        key, moment = (self, _key(args, kwargs)) if args or kwargs else self, _moment
        if key in moment.answers and moment.lasts() and not _passing:
            return moment.answers[key]
        moment = moment if moment.lasts() else _begin_a_moment()
        call, package = partial(self.function.original, *args, **kwargs), self.package
        try:
            outcome = self._outcome(args, kwargs)
            value: Any = outcome and outcome.load()
        except (CopyError, VariableError, OSError) as error:
            swallow(error, strict=True)
            outcome, self._has_failed = None, True  # The next copy would most likely fail too.
        debug(f"{self.name} is {'let through' if outcome is None else 'deferred'}")
        if outcome is None:
            return let_through(call)
        outcome.tell()
        for listener in listeners if self.starts else ():
            listener(self.name, value)
        if outcome.traceback:
            raise value
        if self.entry.kind == "setting":
            package.debts().pop(name := f"{self.name}{args}{kwargs}", None)  # The last one counts.
            package.owe(name, call, is_inherited=True)
            package.settings_made += 1
        elif self.starts:
            package.owe(self.name, call, is_inherited=self.entry.kind == "lasting")
        is_plain = isinstance(value, bool | int | float | str | Likeness | None)
        can_repeat = is_plain and self.entry.kind == "lasting" and key != (self, None)
        if can_repeat and package.state() == () and not package.is_mocked() and not listeners:
            moment.answers[key] = value
        return value

    def _outcome(self, args: tuple[object, ...], kwargs: dict[str, object]) -> Outcome | None:
        if self._has_failed or not self.package.can_defer():
            return None
        _watch_settings(self.package.row.backends, self.package.row.settings)
        if files.root():  # Another machine's answers come from its description.
            from ._simulated import answer

            if described := answer(self.name, (*args, *kwargs.values())):
                return described
        questions, this = self.package.questions, (self.entry.name, _key(args, kwargs))
        with ExitStack() as stack:
            if _lock.acquire(timeout=timeout()):  # Its holder may be waiting for this thread.
                stack.callback(_lock.release)
            variables = cache.watched_values()
            conditions = (self.package, variables, self.package.state(), self.package.settings_made)
            kept: Outcomes = _kept.entries().setdefault(conditions, {})
            outcome = kept.get(this)
            if outcome is None and _copy.CAN_COPY:
                is_first = self.starts and not any(questions[name].starts for name, _ in kept)
                found = self._ask_a_copy(this, partial(self.compute, *args, **kwargs), is_first)
                outcome = found.get(this)
                # Another thread may have changed a mask just before the copy was made.
                if not self.package.is_mocked() and cache.watched_values() == variables:
                    kept.update(self._worth_keeping({**found, **kept}))
            if outcome is not None and this in kept:  # It prints and warns only once.
                kept[this] = outcome.replace(effects=b"")
            return outcome

    def _ask_a_copy(
        self, this: tuple[str, Hashable], compute: Callable[[], object], ahead: bool
    ) -> Outcomes:
        others = [each for each in packages if each is not self.package and not each.is_set_up()]

        def work() -> Iterator[Any]:
            if _passing or self.package.may_have_started():  # Another thread began just now.
                return
            # The copy becomes the process that this one would have been without defer().
            for package in packages:
                package.end()
            if self.starts:
                _drop_the_uninherited()
                self.package.debts().pop(self.name, None)
                Outcome.of(catch_up)
            _check(outcome := Outcome.of(compute))
            yield outcome, [each.is_set_up() for each in others]
            yield from self.package.ask_ahead() if ahead else ()

        (outcome, were_set_up), *usual = _copy.in_a_copy(work, sealed=True) or [(None, ())]
        for other in compress(others, were_set_up):  # The function asked that package in turn.
            other.set_up()
        return {**dict(usual), this: outcome} if outcome else {}

    def _worth_keeping(self, found: Outcomes) -> Outcomes:
        """An error may pass, as that of a busy GPU does, unless there is no device at all."""
        entries = {name: each.entry for name, each in self.package.questions.items()}
        counts = (each for (name, _), each in found.items() if entries[name].is_the_count)
        has_none = any(each.traceback or not each.load() for each in counts)
        return {
            (name, key): outcome
            for (name, key), outcome in found.items()
            if key is not None
            and (has_none if outcome.traceback else entries[name].kind in ("lasting", "idle"))
        }


def _check(outcome: Outcome) -> None:
    """End the copy if its outcome may owe something to its being a copy, or to a shortage."""
    error = outcome.traceback and outcome.pickled and outcome.load()
    is_refused = isinstance(error, OSError) and error.errno
    is_late = type(error).__name__ == "TimeoutError"  # It may have waited for another thread.
    if is_refused or is_late or _seal.has_used_a_decoy() or _seal.is_near_a_limit():
        debug("this copy needed something of the program's, or is near a limit")
        raise SystemExit


def locate(module: str, path: str) -> tuple[object, str]:
    """The object that holds a module's attribute, or None, and the attribute's last part."""
    *parents, attribute = path.split(".")
    owner: object = sys.modules.get(module)
    for parent in parents:
        owner = getattr(owner, parent, None)
    return owner, attribute


def let_through(call: Callable[[], Any], *, catching_up: bool = False) -> Any:
    """Make the call in this process. If it starts a runtime, this stack is the hazard's origin."""
    thread = get_ident()
    if thread in _passing:
        return call()
    if before := tracker.look(added=False):  # Its starter may have chosen a device since.
        _drop_the_uninherited()
    try:
        _passing.add(thread)
        for prepare in () if tracker.is_copy else tuple(starts.before):
            prepare()
        if catching_up:
            catch_up()
        result = call()
    finally:
        _passing.discard(thread)
        after = tracker.look(added=False)
        for name in after.keys() - before.keys():
            tracker.origins.setdefault(name, capture())
        _end_the_started(after)
    started = [name for name, sign in after.items() if sign.stage == "started"]
    for name in () if tracker.is_copy else started:
        for announce in tuple(starts.after):
            announce(name)
        if init := sys.modules.get(f"{PACKAGE}._fork.init"):  # It is loaded if on_init was used.
            init.run_callbacks(name)
    return result


def is_letting_through() -> bool:
    return get_ident() in _passing


def catch_up(only: Package | None = None) -> None:
    """Put the deferred questions to their packages after all, for the sake of their effects."""
    for package in [only] if only else packages:
        debts = package.debts()
        for name in list(debts):
            try:
                if debt := debts.pop(name, None):
                    debug(f"catching up on {name}")
                    debt[0]()
            except Exception as error:  # The use that follows will have the better error.
                swallow(error, strict=True)


def drain(items: list[Any]) -> Iterator[Any]:
    """Empty a list from its end, although other threads may be doing the same."""
    with suppress(IndexError):
        while True:
            yield items.pop()


def _end_the_started(signs: dict[str, Sign]) -> None:
    started = {name for name, sign in signs.items() if sign.stage != "uncertain"}
    for package in packages if started else ():
        if started.intersection(package.row.backends or started):
            package.end()


def _key(args: tuple[object, ...], kwargs: dict[str, object]) -> Hashable:
    """What an answer is kept under, or None if it cannot be kept. True is not taken for 1."""
    key = (args, *kwargs.items(), *map(type, (*args, *kwargs.values())))
    try:
        hash(key)
    except TypeError:
        return None
    return key


class _Moment:
    """The plain answers that can be repeated with no look at the process, until a variable changes.

    `os.environ`, `os.putenv` and native code all change C's array of pointers to the variables.
    """

    def __init__(self) -> None:
        self.answers: dict[Hashable, object] = {}
        self._address = _ENVIRON.value
        array = ctypes.cast(self._address or 0, ctypes.POINTER(ctypes.c_void_p))
        length = next(i for i in count(1) if not array[i - 1]) if array else 0
        self._array = (ctypes.c_char * (length * ctypes.sizeof(_ENVIRON))).from_address(
            self._address or 0
        )
        self._then = self._array.raw if length else None

    def lasts(self) -> bool:
        is_in_place = _ENVIRON.value == self._address and self._address is not None
        return is_in_place and self._array.raw == self._then and os.environ is _OS_ENVIRON


@after_fork  # The parent may have started a runtime unseen.
def _begin_a_moment() -> _Moment:
    global _moment
    _moment = _Moment()
    return _moment


_OS_ENVIRON = os.environ  # A test may put a dict in its place.
_ENVIRON = ctypes.c_void_p.in_dll(_seal.libc, "environ") if _copy.CAN_COPY else ctypes.c_void_p()
_moment = _Moment()
cache.on_refresh.append(_begin_a_moment)


@cache.cached
def _watch_settings(backends: tuple[str, ...], settings: tuple[str, ...]) -> None:
    for name in backends or CATALOGUE:
        registry.get(name)  # Loading a backend watches its variables.
    cache.watch_variables(settings)


def _drop_the_uninherited() -> None:
    for package in packages:
        debts = package.debts()
        for name in [name for name, (_, is_inherited) in list(debts.items()) if not is_inherited]:
            debts.pop(name, None)


@after_fork
def _reset_after_fork() -> None:
    global _lock
    _lock = RLock()
    if not tracker.is_copy:
        _passing.clear()
        _drop_the_uninherited()
