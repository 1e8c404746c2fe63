"""Has a copy of this process answer a package's questions, and keeps the answers."""

import re
import sys
from _thread import RLock, get_ident
from collections.abc import Callable, Hashable, Iterator
from contextlib import closing
from functools import partial
from itertools import compress
from typing import Any

from .._backends import registry
from .._backends.catalogue import CATALOGUE
from .._fork.tracker import tracker
from .._host import VariableError, debug, files, swallow
from .._host.cache import (
    UntilRefresh,
    cached,
    cached_until_variables_change,
    watch_variables,
    watched_values,
)
from .._host.forks import after_fork
from .._records import Sign
from . import copies, starts
from ._intercept import Interception, can_intercept
from ._table import Row
from .copies import CopyError, Outcome

#: Each is called with a question's name and its answer, when that may have spared a start.
listeners: list[Callable[[str, object], object]] = []

_packages: list["Package"] = []
_passing: set[int] = set()  # the threads that are inside a call which was let through
_kept = UntilRefresh()  # the Outcomes for each package, set of variables and state
_lock = RLock()  # Threads wait for one copy, where each would have made its own.

Outcomes = dict[tuple[str, Hashable], Outcome]  # by question and arguments


class Package:
    """The functions of one row, which are taken over until one of its runtimes starts."""

    def __init__(self, row: Row) -> None:
        self.row = row
        self.questions: dict[str, Question] = {}
        #: What the answers depend on beside variables, or None if they cannot be deferred now.
        self.state: Callable[[], Hashable] = lambda: ()
        #: Called when the runtime has started.
        self.on_end: list[Callable[[], object]] = []
        #: For a package that has a set-up of its own: whether it has run, and a way to defer it.
        self.is_set_up: Callable[[], bool] = lambda: False
        self.set_up: Callable[[], object] = lambda: None
        self.has_ended = False
        self._debts: dict[files.Machine, dict[str, tuple[Callable[[], object], bool]]] = {}
        _packages.append(self)

    def debts(self) -> dict[str, tuple[Callable[[], object], bool]]:
        """The calls that never ran here, and whose effects later code may count on."""
        return self._debts.setdefault(files.machine(), {})

    def owe(self, name: str, call: Callable[[], object], *, is_inherited: bool) -> None:
        """A call that takes memory on a device is not inherited, or each worker would take some."""
        self.debts().setdefault(name, (call, is_inherited))

    def install(self) -> None:
        row = self.row
        for column, lasts in ((row.lasting, "lasting"), (row.idle, "idle"), (row.fresh, "fresh")):
            for name, ahead in row.names(column).items():
                self.defer(name, lasts, ahead)
        for name in row.names(row.starts):
            self.watch(name)
        for name in list(vars(sys.modules[row.module])) if row.needs_start else ():
            if re.fullmatch(row.needs_start, name):
                self.start_before(f"{row.module}:{name}")

    def take(self, name: str, owner: object = None) -> Interception | None:
        """A function by its full name, or as an attribute of `owner`, if it can be taken over."""
        found, attribute = locate(name)
        owner = found if owner is None else owner
        if not can_intercept(getattr(owner, attribute, None)):
            return None
        interception = Interception(owner, attribute)
        self.on_end.append(interception.end)
        return interception

    def defer(self, name: str, lasts: str, ahead: str = "", owner: object = None) -> None:
        if function := self.take(name, owner):
            self.questions[name] = question = Question(self, name, function, lasts, ahead)
            function.begin(question.put)

    def watch(self, name: str) -> None:
        """Remember who calls it first, if that starts a runtime. Later calls cost nothing."""
        if (function := self.take(name)) is None:
            return

        def handle(*args: object, **kwargs: object) -> object:
            function.end()
            return let_through(partial(function.original, *args, **kwargs))

        function.begin(handle)

    def start_before(self, name: str, owner: object = None) -> None:
        """Mark a function that counts on what the questions would have done."""
        if (function := self.take(name, owner)) is None:
            return

        def handle(*args: object, **kwargs: object) -> object:
            return let_through(partial(function.original, *args, **kwargs), catching_up=True)

        function.begin(handle)

    def is_mocked(self) -> bool:
        """Whether someone has replaced one of its questions, on which the others may rest."""
        return any(each.function.is_displaced() for each in self.questions.values())

    def can_repeat(self) -> bool:
        """Whether an answer holds for as long as the variables do."""
        return self.state() == () and not self.is_mocked() and not listeners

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
        while self.on_end:
            self.on_end.pop()()

    def ask_ahead(self) -> Iterator[tuple[str, Hashable, Outcome]]:
        """In a copy: the usual questions, since another start of the driver can take seconds."""
        count = 0
        for question in self.questions.values():
            calls = [(i,) for i in range(count)] if question.ahead == "(i)" else [()]
            for args in calls if question.ahead else ():
                outcome = Outcome.of(partial(question.compute, *args))
                yield question.name, _key(args, {}), outcome
                if question.name in self.row.names(self.row.count) and not outcome.traceback:
                    count = outcome.load()


class Question:
    """One function whose answers come from a copy."""

    def __init__(
        self, package: Package, name: str, function: Interception, lasts: str, ahead: str
    ) -> None:
        self.package, self.name, self.function = package, name, function
        self.lasts, self.ahead = lasts, ahead
        #: Whether asking it here would have started the runtime.
        self.starts = True
        #: What the copy calls. An adapter may replace it with something that gives plain data.
        self.compute = function.original
        # The plain answers that can be repeated with no look at the process, until a mask changes.
        self._given: dict[Hashable, object] = {}
        self._given_under: object = None

    def put(self, *args: object, **kwargs: object) -> Any:
        """Return or raise what the package's own function would."""
        key = _key(args, kwargs)
        if key in self._given and self._given_under is _present_settings() and not _passing:
            return self._given[key]
        call, outcome = partial(self.function.original, *args, **kwargs), None
        try:
            if self.package.can_defer():
                _watch_settings(self.package.row)
                settings = _present_settings()
                if files.root():  # Another machine's answers come from its description.
                    from ._simulated import answer

                    outcome = answer(self.name, (*args, *kwargs.values()))
                outcome = outcome or self._outcome(key, args, kwargs)
            value: Any = outcome and outcome.load()
        except (CopyError, VariableError) as error:
            swallow(error)
            self.function.end()  # The next copy would most likely fail too.
            outcome = None
        debug(f"{self.name} is {'let through' if outcome is None else 'deferred'}")
        if outcome is None:
            return let_through(call)
        outcome.tell()
        for listener in listeners if self.starts else ():
            listener(self.name, value)
        if outcome.traceback:
            raise value
        if self.starts:
            self.package.owe(self.name, call, is_inherited=self.lasts == "lasting")
        if self.lasts == "lasting" and key is not None and self.package.can_repeat():
            if self._given_under is not settings:
                self._given, self._given_under = {}, settings
            if isinstance(value, bool | int | float | str | None):
                self._given[key] = value
        return value

    def _outcome(
        self, key: Hashable, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> Outcome | None:
        questions = self.package.questions
        with _lock:
            conditions = (self.package, watched_values(), self.package.state())
            kept: Outcomes = _kept.entries().setdefault(conditions, {})
            outcome = kept.get((self.name, key))
            if outcome is None and copies.CAN_COPY:
                is_first = self.starts and not any(questions[name].starts for name, _ in kept)
                found = self._ask_a_copy(key, partial(self.compute, *args, **kwargs), is_first)
                outcome = found.get((self.name, key))
                if not self.package.is_mocked():
                    kept.update(self._worth_keeping({**found, **kept}))
            if outcome is not None and (self.name, key) in kept:  # It prints and warns only once.
                kept[self.name, key] = Outcome(outcome.pickled, outcome.traceback)
            return outcome

    def _ask_a_copy(self, key: Hashable, compute: Callable[[], object], ahead: bool) -> Outcomes:
        others = [each for each in _packages if each is not self.package and not each.is_set_up()]

        def work() -> Iterator[Any]:
            if _passing or self.package.may_have_started():  # Another thread began just now.
                return
            # The copy becomes the process that this one would have been without defer().
            for package in _packages:
                package.end()
            if self.starts:
                _drop_the_uninherited()
                self.package.debts().pop(self.name, None)
                Outcome.of(catch_up)
            yield Outcome.of(compute), [each.is_set_up() for each in others]
            yield from self.package.ask_ahead() if ahead else ()

        with closing(copies.in_a_copy(work)) as items:
            outcome, were_set_up = next(items, (None, ()))
            found: Outcomes = {(self.name, key): outcome} if outcome else {}
            try:
                for name, its_key, usual in items:
                    found.setdefault((name, its_key), usual)
            except CopyError as error:  # Only a question that nobody asked has gone wrong.
                swallow(error)
        for other in compress(others, were_set_up):  # The function asked that package in turn.
            other.set_up()
        return found

    def _worth_keeping(self, found: Outcomes) -> Outcomes:
        """An error may pass, as that of a busy GPU does, unless there is no device at all."""
        row, questions = self.package.row, self.package.questions
        counts = (found.get((name, _key((), {}))) for name in row.names(row.count))
        has_none = any(each and (each.traceback or not each.load()) for each in counts)
        return {
            (name, key): outcome
            for (name, key), outcome in found.items()
            if key is not None
            and (has_none if outcome.traceback else questions[name].lasts != "fresh")
        }


def locate(name: str) -> tuple[object, str]:
    """The object that holds "module:attribute", or None, and the attribute's last part."""
    module, _, path = name.partition(":")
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
        return call()
    finally:
        _passing.discard(thread)
        after = tracker.look(added=False)
        for name in after.keys() - before.keys():
            from .._fork.stacks import capture

            tracker.origins.setdefault(name, capture())
        _end_the_started(after)
        for name, sign in () if tracker.is_copy else after.items():
            for announce in tuple(starts.after) if sign.stage == "started" else ():
                announce(name)


def is_letting_through() -> bool:
    return get_ident() in _passing


def catch_up(only: Package | None = None) -> None:
    """Put the deferred questions to their packages after all, for the sake of their effects."""
    for package in [only] if only else _packages:
        debts = package.debts()
        for name in list(debts):
            try:
                if debt := debts.pop(name, None):
                    debug(f"catching up on {name}")
                    debt[0]()
            except Exception as error:  # The use that follows will have the better error.
                swallow(error)


def _end_the_started(signs: dict[str, Sign]) -> None:
    started = {name for name, sign in signs.items() if sign.stage != "uncertain"}
    for package in _packages if started else ():
        if started.intersection(package.row.backends or started):
            package.end()


def _key(args: tuple[object, ...], kwargs: dict[str, object]) -> Hashable:
    """What an answer is kept under, or None if it cannot be kept. True is not taken for 1."""
    if not args and not kwargs:
        return ()
    key = (args, *kwargs.items(), *map(type, (*args, *kwargs.values())))
    try:
        hash(key)
    except TypeError as error:
        swallow(error)
        return None
    return key


@cached_until_variables_change
def _present_settings() -> object:
    """An object that is replaced whenever a mask or a setting changes."""
    return object()


@cached
def _watch_settings(row: Row) -> None:
    for name in row.backends or CATALOGUE:
        registry.get(name)  # Loading a backend watches its variables.
    watch_variables(row.settings)


def _drop_the_uninherited() -> None:
    for package in _packages:
        debts = package.debts()
        for name in [name for name, (_, is_inherited) in debts.items() if not is_inherited]:
            del debts[name]


@after_fork
def _reset_after_fork() -> None:
    global _lock
    _lock = RLock()
    if tracker.is_copy:
        return
    _passing.clear()
    _drop_the_uninherited()
    for package in _packages:
        for question in package.questions.values():
            question._given = {}  # The parent may have started a runtime unseen.
