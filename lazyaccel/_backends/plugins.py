"""Third parties' backends: finds them, checks them, and keeps their faults from spreading.

It is imported only when there is one.
"""

from _thread import get_ident
from collections.abc import Callable, Container, Mapping
from importlib import import_module

from .._errors import LazyAccelError
from .._host import packages
from .._host.cache import UntilRefresh, forget_answers, watch_variables
from .._host.forks import forking, is_being_imported
from .._host.guest import PLUGINS, hints, is_shortage, swallow
from .._host.process import Process, Unreadable
from .._records import Build, Device, Inventory, Sign
from .base import Backend
from .catalogue import Vendor

_STATES = ("available", "absent", "no-driver", "denied", "masked", "broken", "unknown")
_STAGES = ("uncertain", "failed", "started", "inherited")
_FORMATS = ("fatbin", "bundle", None)
_FIELD_TYPES = {
    **dict.fromkeys(("kind", "name", "uuid", "pci_address", "arch", "fabric"), str),
    **dict.fromkeys(("index", "memory", "numa_node", "physical_index", "compute_units"), int),
    **dict.fromkeys(("capability", "cpus", "dtypes", "peers"), tuple),
    **dict.fromkeys(("integrated", "confidential"), bool),
}

_loaded = UntilRefresh()  # what each plugin's import gave, by name


class PluginError(LazyAccelError):
    """A third party's method raised, or returned what it may not."""


def discover(reserved: Container[str]) -> tuple[str, ...]:
    """The name of each module in the namespace. None is imported."""
    names = set()
    for entry in packages.entries(PLUGINS):
        name, dot, _ = entry.partition(".")
        inside = [] if dot else packages.entries(PLUGINS, entry)
        is_module = entry.endswith((".py", ".so", ".pyd")) or any(
            each.startswith("__init__.") for each in inside
        )
        if is_module and name.isidentifier() and not name.startswith("_"):
            names.add(f"{PLUGINS}.{name}" if name in reserved else name)
    return tuple(sorted(names))


def load(name: str) -> Backend:
    """The backend of a module that `discover` named, or a stand-in that says what is wrong."""
    if "." in name:
        return Broken(name, f"the name {name.partition('.')[2]!r} is taken: rename the plugin")
    loaded: dict[str, Backend] = _loaded.entries()
    if name in loaded:
        return loaded[name]
    backend, is_final = _import(name)
    if is_final:
        return loaded.setdefault(name, backend)
    forget_answers()  # They would go on leaving it out.
    return backend


def row_of(backend: Backend) -> Vendor:
    """Its plain data, as the catalogue has a built-in backend's."""
    return Vendor(**{field: getattr(backend, field) for field in vars(Vendor())})


def _import(name: str) -> tuple[Backend, bool]:
    """What importing a plugin gives, and whether another try would give the same."""
    module = f"{PLUGINS}.{name}"
    # The importing thread may need a lock which another library's fork hook has taken.
    if get_ident() in forking and is_being_imported(module):
        return NotYetLoaded(name, f"another thread was importing {module} at a fork"), False
    try:
        # No lock is held, for the plugin may ask lazyaccel things or wait for a thread that does.
        found = vars(import_module(module))
        if "BACKEND" not in found:
            if is_being_imported(module):
                return Broken(name, f"{module} is still being imported"), False
            raise AttributeError("it defines no BACKEND")
        backend = Guarded(found["BACKEND"])
        if backend.name != name:
            raise ValueError(f"its backend is named {backend.name!r}, and not after the module")
        return backend, True
    except (Exception, SystemExit) as error:
        swallow(error)
        reason = f"{module} cannot be loaded: {_describe(error)}"
        if is_shortage(error):
            return NotYetLoaded(name, reason), False
        return Broken(name, reason), True


class Broken(Backend):
    """A plugin that never loaded. It is built for nothing, and is no hazard to a fork."""

    def __init__(self, name: str, reason: str) -> None:
        self.name, self._reason = name, reason

    def scan(self, details: bool) -> Inventory:
        return Inventory("broken", self._reason, cause="plugin")

    def start(self) -> None:
        raise LazyAccelError(f"cannot start {self.name}: {self._reason}")


class NotYetLoaded(Broken):
    """A plugin that cannot be loaded just now, through no fault of its own. It may have started."""

    def signs(self, process: Process) -> Sign | None:
        raise Unreadable(self._reason)


class Guarded(Backend):
    """A third party's backend, with all that it declares and returns checked."""

    def __init__(self, backend: Backend) -> None:
        _check_declarations(backend)
        self.backend = backend
        vars(self).update({field: getattr(backend, field) for field in ("name", *_DECLARATIONS)})
        self.masks, self.settings = tuple(backend.masks), tuple(backend.settings)
        # With no package named, the plugin is itself the binding, and so is always built.
        self.packages = dict(backend.packages) or {f"{self.name} plugin": ""}
        self.last_resort = backend.last_resort is True
        watch_variables((*self.masks, *self.settings))

    def scan(self, details: bool) -> Inventory:
        try:
            self._try_signs()
            found: Inventory = self._call("scan", self._inventory_fault, details)
        except PluginError as error:
            return Inventory("broken", str(error), cause="plugin")
        return found

    def select(self, inventory: Inventory) -> Inventory:
        forget_answers()  # It may read more than the masks that it declares.
        try:
            found: Inventory = self._call("select", self._selection_fault, inventory)
        except PluginError as error:
            return Inventory("broken", str(error), cause="plugin")
        return found

    def restrict(self, devices: tuple[Device, ...]) -> dict[str, str]:
        return dict(self._call("restrict", _variables_fault, devices))

    def free_memory(self, inventory: Inventory) -> tuple[int | None, ...]:
        unknown, free = super().free_memory(inventory), self._optional("free_memory", inventory)
        fits = isinstance(free, tuple) and len(free) == len(unknown)
        return free if fits and all(isinstance(each, int | None) for each in free) else unknown

    def signs(self, process: Process) -> Sign | None:
        sign: Sign | None = self._call("signs", _sign_fault, process)
        return sign

    def start(self) -> None:
        self.backend.start()

    def objection(self, inventory: Inventory, build: Build) -> str | None:
        return str(self._optional("objection", inventory, build) or "") or None

    def tools(self) -> "hints.Any":
        default, tools = super().tools(), self._optional("tools")
        return tools if isinstance(tools, type(default)) else default

    def _optional(self, method: str, *arguments: object) -> "hints.Any":
        """What a method returns, or None if it fails. The caller can do without it."""
        try:
            return self._call(method, lambda _: None, *arguments)
        except PluginError:
            return None

    def _try_signs(self) -> None:
        """Faulty signs make every fork look unsafe, so the report has to show them."""
        if type(self.backend).signs is not Backend.signs:
            try:
                self.signs(Process())
            except PluginError as error:
                if not isinstance(error.__cause__, OSError):  # as Process raises with no /proc
                    raise

    def _call(
        self, method: str, find_fault: Callable[..., str | None], *arguments: object
    ) -> "hints.Any":
        try:
            result = getattr(self.backend, method)(*arguments)
            fault = find_fault(result)
        except (Exception, SystemExit) as error:
            swallow(error)
            if is_shortage(error):
                raise
            raise PluginError(f"{self.name}'s {method}() raised {_describe(error)}") from error
        if fault:
            raise PluginError(f"{self.name}'s {method}() returned {fault}")
        return result

    def _inventory_fault(self, found: object) -> str | None:
        if not isinstance(found, Inventory):
            return f"{type(found).__name__}, not an Inventory"
        if found.state not in _STATES:
            return f"the state {found.state!r}, which is not one of {', '.join(_STATES)}"
        if not isinstance(found.reason, str) or not isinstance(found.driver_version, str | None):
            return "a reason or a driver version that is not a string"
        if not isinstance(found.devices, tuple) or not all(map(self._is_device, found.devices)):
            return f"devices that are not a tuple of well-formed Device({self.name!r}, ...)"
        if found.state == "available":
            return None if found.devices else "the state 'available' with no device"
        if found.visible:
            return f"the state {found.state!r} with a numbered device"
        return None if found.reason else f"the state {found.state!r} without a reason"

    def _selection_fault(self, found: "hints.Any") -> str | None:
        if fault := self._inventory_fault(found):
            return fault
        indices = [device.index for device in found.visible]
        if found.state == "available" and indices != list(range(len(indices) or 1)):
            return "devices that are not numbered from 0: use Inventory.showing()"
        return None

    def _is_device(self, device: object) -> bool:
        return (
            isinstance(device, Device)
            and device.backend == self.name
            and all(isinstance(vars(device)[f], kind | None) for f, kind in _FIELD_TYPES.items())
        )


def _check_declarations(backend: object) -> None:
    if not isinstance(backend, Backend):
        raise TypeError(f"a backend is an instance of a lazyaccel.Backend subclass: {backend!r}")
    name = getattr(backend, "name", None)
    if not (isinstance(name, str) and name.isascii() and name.isidentifier() and name.islower()):
        raise ValueError(f"a backend's name is a lower-case identifier, unlike {name!r}")
    if type(backend).scan is Backend.scan:
        raise TypeError(f"the backend {name!r} does not define scan()")
    for field, (is_valid, expected) in _DECLARATIONS.items():
        if not is_valid(value := getattr(backend, field)):
            raise TypeError(f"{name}'s {field} must {expected}: {value!r}")


def _is_text(value: object) -> bool:
    return isinstance(value, str)


def _is_identifier(value: object) -> bool:
    return isinstance(value, str) and value.isidentifier()


def _all(is_valid: Callable[[object], bool]) -> Callable[[object], bool]:
    return lambda items: isinstance(items, tuple | list) and all(map(is_valid, items))


def _each_value(is_valid: Callable[[object], bool]) -> Callable[[object], bool]:
    return lambda table: (
        isinstance(table, Mapping)
        and all(isinstance(key, str) and is_valid(value) for key, value in table.items())
    )


_DECLARATIONS: dict[str, tuple[Callable[[object], bool], str]] = {
    "device_type": (lambda value: isinstance(value, str | None), "be a string"),
    **dict.fromkeys(("dist_backend", "renamed_by", "runtime"), (_is_text, "be a string")),
    **dict.fromkeys(
        ("masks", "settings"), (_all(_is_identifier), "be a tuple of variables' names")
    ),
    **dict.fromkeys(("libraries", "modules"), (_all(_is_text), "be a tuple of names")),
    "packages": (_each_value(_is_identifier), "map each package to a top-level module"),
    "sections": (_each_value(_FORMATS.__contains__), f"map each name to one of {_FORMATS}"),
}


def _sign_fault(sign: object) -> str | None:
    if sign is None or (
        isinstance(sign, Sign) and sign.stage in _STAGES and isinstance(sign.evidence, str)
    ):
        return None
    return f"{sign!r}, not None or a Sign whose stage is one of {', '.join(_STAGES)}"


def _variables_fault(variables: object) -> str | None:
    if isinstance(variables, dict) and all(
        _is_identifier(name) and isinstance(value, str) for name, value in variables.items()
    ):
        return None
    return f"{variables!r}, not a dict of variables and their text"


def _describe(error: BaseException) -> str:
    try:
        return f"{type(error).__name__}: {error}"
    except Exception as another:  # Even its __str__ is the third party's.
        swallow(another)
        return type(error).__name__
