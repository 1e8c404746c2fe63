"""torch's device modules, such as torch.cuda, whose questions also set up torch's own state.

Such a set-up is deferred like a question, and is then owed. Meanwhile torch's own code is told that
it has run, and whatever needs its effects, such as the allocator, gets the real set-up first.
"""

import atexit
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from inspect import ismodule
from types import SimpleNamespace
from typing import Any

from .._fork.advice import remedy
from .._fork.policy import describe
from .._fork.tracker import tracker
from .._host.forks import after_fork
from . import importing
from ._intercept import Interception, can_intercept
from ._likeness import describe_object
from ._questions import Package, Question, catch_up, drain, is_letting_through, let_through
from .copies import caller

# The private names in a device module that this relies on.
_STATE = {"_lazy_init", "_initialized", "_initialization_lock", "default_generators"}
# The questions that call _lazy_init() themselves, and what they rest on.
_ABOUT_MEMORY = ("mem_get_info", "set_per_process_memory_fraction")
_SET_UP = (
    *("current_device", "get_device_properties", "can_device_access_peer"),
    *("get_sync_debug_mode", "get_per_process_memory_fraction", *_ABOUT_MEMORY),
)
_BENEATH = ("_lazy_init", "cudart", "_cudart", "_get_device_properties")
_NATIVE_BENEATH = ("init", "getDevice", "canDeviceAccessPeer", "getMemoryInfo", "setMemoryFraction")
# The readers of is_initialized() that need the truth while the set-up is owed.
_CAN_WAIT = ("_lazy_init", "_lazy_call", "set_rng_state", "empty_cache")
# The native functions that read the state without setting it up: mostly the allocator's.
_NATIVE_READERS = (
    r"_({}|accelerator)_(?!.*Allocator(Backend|Settings))"
    r".*(Alloc|[mM]emory|Pool|Stats|Cache|History|Handle|synchronizeDevice|PrimaryContext)"
)

_modules: dict[str, "_DeviceModule"] = {}  # by torch's name for the device


def adapt_device_module(package: Package) -> None:
    row = package.row
    (count,) = (each for each in row.questions if each.is_the_count)
    if not can_intercept(getattr(sys.modules[count.module], count.name, None)):
        return  # This build is not for this device.
    names = vars(sys.modules[row.module])
    if not (names.keys() >= _STATE and can_intercept(names["_lazy_init"])):
        package.defer(count)  # Its set-up has another shape, so only the count is safe to defer.
        return
    package.install()
    device = _modules[row.backends[0]] = _DeviceModule(package, package.questions[count.name])
    if row.module == "torch.cuda":
        from . import _models

        importing.after_import("torch.nn.modules.module", partial(_models.install, device))


class _DeviceModule:
    def __init__(self, package: Package, count: Question) -> None:
        self.package = package
        self.module: Any = sys.modules[package.row.module]
        #: Whether the plain program would have something on a device by now, as a waiting model.
        self.holds_memory: Callable[[], bool] = lambda: False
        self._native = sys.modules[count.entry.module]
        self._lazy_init = package.questions["_lazy_init"]
        # Once set up, device_count() asks the runtime, which the set-up has started already.
        self._count = Question(package, count.entry, count.function)
        self._count.starts = False
        self._has_readers = False
        self._until_set_up: list[Interception] = []  # even if another library starts the runtime
        package.is_set_up, package.set_up = lambda: self.is_owed() or self._is_real(), self.set_up
        package.is_undermined = self._is_undermined
        for name, question in package.questions.items():
            function = question.function
            if name in _SET_UP:
                function.begin(partial(self._put_when_set_up, question))
            elif "memory" in name:
                function.begin(partial(self._put_if_owed, question))
            elif name == "device_count":
                question.starts = False  # Until its set-up, torch asks a management library.
                function.begin(partial(self._device_count, question))
            if name == "get_device_properties":
                question.compute = partial(_described, function.original)
            if name in ("_lazy_init", "device_count"):
                package.on_end.remove(function.end)
                self._until_set_up.append(function)
        self._lazy_init.function.begin(self._start)
        package.on_end.append(self._is_real)
        if chooser := package.take("set_device"):
            chooser.begin(partial(self._set_device, chooser))

    def set_up(self) -> None:
        """Raise or warn as torch's set-up would, and owe it."""
        self._lazy_init.put()
        if self._is_real():  # No copy could answer.
            self._start()
        elif self.is_owed() and not self._has_readers:
            self._take_readers()

    def free_memory(self, index: int) -> int:
        """What a device has free, with nothing of this process's on it."""
        return int(self.package.questions["mem_get_info"].put(index)[0])

    def is_owed(self) -> bool:
        return self._lazy_init.name in self.package.debts() and not self._is_real()

    def can_tell_memory(self) -> bool:
        """Whether a copy's figures would be right. If not, this makes torch's own right."""
        if holds_memory := self.holds_memory():
            self._start()
        return not holds_memory

    def _is_undermined(self) -> bool:
        """A test, or a package such as `spaces`, may have put its own runtime beneath torch."""
        kind, homes = self.package.row.backends[0], {"torch", _top(self.module.__name__)}
        native = (vars(self._native).get(f"_{kind}_{name}") for name in _NATIVE_BENEATH)
        parts = filter(None, [*map(vars(self.module).get, _BENEATH), *native])
        names = (p.__name__ if ismodule(p) else getattr(p, "__module__", "") for p in parts)
        return any(_top(name) not in homes for name in names)

    def _put_if_owed(self, question: Question, /, *args: object, **kwargs: object) -> object:
        """Before the set-up torch keeps no statistics, and says so without starting anything."""
        if not self.is_owed() or not self.can_tell_memory():
            return question.function.original(*args, **kwargs)
        return self._put_by_index(question, *args, **kwargs)

    def _put_when_set_up(self, question: Question, /, *args: object, **kwargs: object) -> object:
        needs_memory = question.entry.name in _ABOUT_MEMORY
        if self._is_undermined() or (needs_memory and not self.can_tell_memory()):
            return question.function.original(*args, **kwargs)
        self.set_up()
        return self._put_by_index(question, *args, **kwargs)

    def _put_by_index(self, question: Question, *args: object, **kwargs: object) -> object:
        """None, "cuda" and 0 are one device, whose answer the first copy has given already."""
        takes_a_device = question.entry.ahead.endswith("device")
        if takes_a_device and len(args) + len(kwargs) <= 1 and set(kwargs) <= {"device"}:
            device = args[0] if args else kwargs.get("device")
            if index_of := getattr(self.module, "_get_device_index", None):
                return question.put(index_of(device, optional=True))
        return question.put(*args, **kwargs)

    def _device_count(self, question: Question, *args: object, **kwargs: object) -> object:
        if self.is_owed() and not args and not kwargs:
            return self._count.put()
        ask = question.function.original if self.package.has_ended else question.put
        return ask(*args, **kwargs)

    def _set_device(self, function: Interception, *args: object, **kwargs: object) -> object:
        call = partial(function.original, *args, **kwargs)
        if not self.chooses_the_first(*args, *kwargs.values()):
            return call()
        self.package.owe("set_device", call, is_inherited=False)  # It makes a context too.
        return None

    def chooses_the_first(self, *arguments: object) -> bool:
        """Whether a call only makes device 0 the current one, which it is already."""
        if len(arguments) != 1 or not self.package.can_defer():
            return False
        kind = self.package.row.backends[0]
        if str(arguments[0]) != ("0" if type(arguments[0]) is int else f"{kind}:0"):
            return False
        self.set_up()
        return self.is_owed()

    def _start(self) -> None:
        """torch's real set-up, which each real use begins with."""

        def start() -> None:
            self._lazy_init.function.original()
            if self._is_real():
                catch_up(self.package)

        try:
            let_through(start)
        except RuntimeError as error:
            inherited = [each for each in tracker.hazards() if tracker.has_inherited(each.backend)]
            if inherited:
                _add_note(error, f"lazyaccel: it was forked too late:\n{describe(inherited)}")
            raise

    def after_fork(self) -> None:
        """Be there to explain torch's refusal, in a child that was forked too late."""
        if any(map(tracker.has_inherited, self.package.row.backends)):
            self.package.end()
            self._lazy_init.function.begin(self._start)

    def _is_real(self) -> bool:
        """Whether torch is really set up. From then on its functions are left alone."""
        is_real = self.module._initialized is True
        is_done = is_real or (tracker.is_copy and self.package.has_ended)
        for function in drain(self._until_set_up) if is_done else ():
            function.end()
        return is_real

    def _pay(self) -> None:
        if self.is_owed():
            self._start()

    def _pay_if_started(self) -> None:
        """Once anything has started the runtime, there is nothing to gain by waiting."""
        if self.is_owed() and not is_letting_through() and self.package.may_have_started():
            self._start()

    def _take_readers(self) -> None:
        module, pay, is_set_up = self.module, self._pay, self.package.is_set_up
        native, self._has_readers = self._native, True
        pattern = _NATIVE_READERS.format(self.package.row.backends[0])
        handlers: list[tuple[object, str, Callable[..., object]]] = [
            (module, "is_initialized", self._is_initialized),
            (module, "_lazy_call", self._lazy_call),
            *((native, name, self._read) for name in vars(native) if re.match(pattern, name)),
        ]
        for owner, name, handler in handlers:
            if can_intercept(getattr(owner, name, None)):
                self._until_set_up.append(function := Interception(owner, name))
                function.begin(partial(handler, function.original))

        class Unset:
            """Takes the place of False in `_initialized`, which `checkpoint` reads."""

            def __bool__(self) -> bool:
                return caller().f_globals is not vars(module) and is_set_up()

            def __repr__(self) -> str:
                return "False"

        class Generators(tuple[object, ...]):
            """Takes the place of the empty tuple that the set-up replaces."""

            def __getitem__(self, index: Any) -> Any:
                return self._real()[index]

            def __iter__(self) -> Iterator[object]:
                yield from self._real()

            def __len__(self) -> int:
                return len(self._real())

            def _real(self) -> Any:
                pay()
                return () if module.default_generators is self else module.default_generators

        with module._initialization_lock:  # Another thread may be setting it up for real.
            if module._initialized is False:
                module._initialized, module.default_generators = Unset(), Generators()

    def _read(self, original: Callable[..., object], *args: object, **kwargs: object) -> object:
        self._pay()
        return original(*args, **kwargs)

    def _is_initialized(self, original: Callable[[], object]) -> bool:
        """It stays False for outside callers, whose fork guards read it."""
        reader = caller()
        is_torch = _top(reader.f_globals.get("__name__")) in ("torch", _top(self.module.__name__))
        if is_torch and reader.f_code.co_name in _CAN_WAIT:
            return original() is True
        self._pay_if_started()
        return original() is True or (is_torch and self.is_owed())

    def _lazy_call(
        self, original: Callable[..., object], callback: Callable[[], object], **kinds: object
    ) -> object:
        """Queue a call, such as a seed, so that it does later what it would have done now."""

        def on_the_first_device() -> None:  # Another library may choose another meanwhile.
            with self.module.device(0) if self.module.current_device() else nullcontext():
                callback()

        self._pay_if_started()
        if not self.is_owed():
            return original(callback, **kinds)
        seeds = getattr(self.module, "_lazy_seed_tracker", None)
        if seeds and not any(kinds.values()):  # torch would replay the seeds after this call.
            self.module._queued_calls.extend(filter(None, seeds.get_calls()))
            seeds.__init__()
        return original(on_the_first_device, **kinds)


def _top(module: object) -> str:
    return str(module).partition(".")[0]


def _add_note(error: BaseException, problem: str) -> None:
    if sys.version_info >= (3, 11):
        error.add_note(f"{problem}\n{remedy()}")
    else:
        error.args = (f"{error}\n{problem}\n{remedy()}",)


def _described(function: Callable[..., object], *args: object, **kwargs: object) -> object:
    return describe_object(function(*args, **kwargs))


def adapt_accelerator(package: Package) -> None:
    """torch.accelerator, which speaks for whichever device module this build of torch has."""

    def handle(handler: Any, function: Interception, *args: object, **kwargs: object) -> object:
        call = partial(function.original, *args, **kwargs)
        chosen = _modules and sys.modules["torch._C"]._accelerator_getAccelerator()
        module = _modules.get(getattr(chosen, "type", ""))
        return call() if module is None or kwargs else handler(module, call, *args)

    def current_device_index(module: _DeviceModule, call: Callable[[], object], *args: Any) -> Any:
        return call() if args else module.module.current_device()

    def set_device_index(module: _DeviceModule, call: Callable[[], object], *args: Any) -> object:
        return None if module.chooses_the_first(*args) else call()

    def current_stream(module: _DeviceModule, call: Callable[[], object], *args: Any) -> object:
        # Each step of an optimizer asks whether a graph is being captured, even on the CPU.
        is_a_step = caller().f_code.co_name.endswith("_graph_capture_health_check")
        if is_a_step and module.chooses_the_first(0):
            return SimpleNamespace(is_capturing=lambda: False)
        return call()

    def empty_cache(module: _DeviceModule, call: Callable[[], object], *args: Any) -> object:
        return None if module.is_owed() and not args else call()

    def ask(
        question: Question, module: _DeviceModule, call: Callable[[], object], *args: Any
    ) -> Any:
        if "memory_stats" not in question.name:  # Without a set-up, torch keeps no statistics.
            module.set_up()
        return question.put(*args) if module.is_owed() and module.can_tell_memory() else call()

    package.install()
    for question in package.questions.values():
        question.function.begin(partial(handle, partial(ask, question), question.function))
    handlers = {
        "current_device_index": current_device_index,
        "set_device_index": set_device_index,
        "current_stream": current_stream,
        "empty_cache": empty_cache,
        "empty_host_cache": empty_cache,
    }
    for name, handler in handlers.items():
        if function := package.take(name):
            function.begin(partial(handle, handler, function))


@after_fork
def _after_fork() -> None:
    if tracker.is_copy:
        return
    atexit.register(_drop_the_inherited_pool)
    for module in _modules.values():
        module.after_fork()


def _drop_the_inherited_pool() -> None:
    """At exit torch would wait for the threads that the parent's set_num_threads() made.

    Calling that again makes torch notice the fork.
    """
    torch = sys.modules.get("torch")
    if torch and hasattr(torch, "set_num_threads"):
        torch.set_num_threads(torch.get_num_threads())
