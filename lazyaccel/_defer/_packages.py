"""Takes over a row's functions. Some packages need an adapter for that, and torch's is apart."""

import ctypes
import gc
import re
import sys
import warnings
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any
from weakref import WeakSet

from .._host.guest import debug, swallow
from . import _torch
from ._intercept import Interception
from ._questions import Package, let_through, locate, packages
from ._table import TABLE, Function, Row

# The CUDA driver's functions that count on an earlier question to have started it.
_NEEDS_THE_DRIVER = re.compile(r"cu(?!DriverGetVersion|GetError|GetProcAddress|Logs)[A-Z]\w+")
_TRITON_PROPERTIES = Function("utils.get_device_properties")
_TRITON_QUESTIONS = (
    _TRITON_PROPERTIES,
    Function("utils.get_device_capability"),
    Function("utils.get_current_device", "idle"),
)
# These need no driver, or follow load_binary and must not be slowed.
_TRITON_LEFT_ALONE = ("launch", "build_signature_metadata")


def adapt(row: Row) -> None:
    """Called as soon as the row's module has been imported, before anyone can use it."""
    if not packages:
        _adapt_ctypes(Package(Row("ctypes", backends=("cuda",))))
    package = Package(row)
    try:
        (_ADAPTERS.get(row.module, Package.install) if row in TABLE else Package.install)(package)
    except Exception as error:  # A version of another shape answers for itself.
        package.end()
        swallow(error)
    debug(f"{row.module} has these questions deferred: {', '.join(package.questions) or 'none'}")
    for entry in () if row in TABLE else row.questions:
        if not callable(getattr(*locate(row.module, entry.name), None)):
            text = f"defer() ignores '{row.module}:{entry.name}': that module has no such function"
            warnings.warn(text, RuntimeWarning, stacklevel=1)


def _adapt_cuda_python(package: Package) -> None:
    for name in filter(_NEEDS_THE_DRIVER.fullmatch, list(vars(sys.modules[package.row.module]))):
        package.start_before(name)


def _adapt_ctypes(package: Package) -> None:
    """Each loaded library has a class for its functions, so only the driver's calls come here."""
    base: Any = vars(ctypes)["_CFuncPtr"]
    guarded: WeakSet[Any] = WeakSet()

    def needs_the_driver(function: object) -> bool:
        name = getattr(function, "__name__", "") if type(function).__base__ is base else ""
        return name != "cuInit" and bool(_NEEDS_THE_DRIVER.fullmatch(name))

    def call(function: object, /, *args: object, **kwargs: object) -> object:
        proceed = partial(base.__call__, function, *args, **kwargs)
        # lazyaccel, under any name, calls the driver to learn whether it has started.
        is_a_look = "._backends." in str(sys._getframe(1).f_globals.get("__name__"))
        if is_a_look or not needs_the_driver(function) or not any(map(Package.debts, packages)):
            return proceed()
        return let_through(proceed, catching_up=True)

    def guard(function: object) -> object:
        if needs_the_driver(function) and not package.has_ended:
            guarded.add(kind := type(function))
            kind.__call__ = call  # type: ignore[method-assign]
        return function

    def unguard() -> None:
        for kind in list(guarded):
            del kind.__call__

    if look_up := package.take("CDLL.__getitem__"):
        look_up.begin(lambda *args: guard(look_up.original(*args)))
        package.on_end.append(unguard)
        classes = (each for each in base.__subclasses__() if each.__name__ == "_FuncPtr")
        for function in gc.get_referrers(*classes):  # those that have been looked up already
            guard(function)


def _adapt_triton_on_cuda(package: Package) -> None:
    """triton builds its native functions at first use. They expect a driver that has started."""
    utils_class = sys.modules[package.row.module].CudaUtils
    questions = {each.name: each for each in _TRITON_QUESTIONS}

    def adapt(utils: object) -> None:
        for name in list(vars(utils)):
            if question := questions.get(f"utils.{name}"):
                package.defer(question, owner=utils)
            elif name not in _TRITON_LEFT_ALONE:
                package.start_before(name, owner=utils)

    def build(utils: object) -> None:
        assert constructor
        constructor.original(utils)
        if not package.has_ended:
            adapt(utils)

    package.install()
    if constructor := package.take("CudaUtils.__init__"):
        constructor.begin(build)
        if hasattr(utils_class, "instance"):
            adapt(utils_class.instance)


def _adapt_triton_on_rocm(package: Package) -> None:
    """Loading these native functions starts ROCm, so that waits until one is really used."""
    driver: Any = sys.modules[package.row.module]
    constructor = Interception(driver.HIPUtils, "__init__")
    launcher = Interception(driver.HIPLauncher, "__init__")

    def postpone(utils: Any) -> None:
        if not package.can_defer():
            return load(utils)
        if not vars(utils):
            utils.get_device_properties = lambda index: get(utils, "get_device_properties")(index)
            package.defer(_TRITON_PROPERTIES, owner=utils)
            driver.HIPUtils.__getattr__ = get
            launcher.begin(partial(make_launcher, utils))  # It reads what loading defines.
        return None

    def load(utils: object) -> None:
        constructor.end()
        launcher.end()
        if "__getattr__" in vars(driver.HIPUtils):
            del driver.HIPUtils.__getattr__
        let_through(partial(constructor.original, utils))

    def get(utils: object, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if "load_binary" not in vars(utils):
            load(utils)
        return object.__getattribute__(utils, name)

    def make_launcher(utils: object, *args: object, **kwargs: object) -> None:
        load(utils)
        launcher.original(*args, **kwargs)

    if not hasattr(driver.HIPUtils, "instance"):
        constructor.begin(postpone)


def _adapt_jax(package: Package) -> None:
    """JAX's answers also depend on its configuration, which a program changes in code."""
    bridge: Any = sys.modules[package.row.module]

    def state() -> Hashable:
        # A copy has none of XLA's threads, and must never join a cluster in this process's name.
        if bridge._backends or bridge.distributed.global_state.client is not None:
            package.end()
            return None
        return repr([bridge.config.config.values, list(bridge._backend_factories)])

    package.state = state
    package.install()


_ADAPTERS: dict[str, Callable[[Package], None]] = {
    "torch.cuda": _torch.adapt_device_module,
    "torch.xpu": _torch.adapt_device_module,
    "torch_npu.npu": _torch.adapt_device_module,
    "torch.accelerator": _torch.adapt_accelerator,
    "triton.backends.nvidia.driver": _adapt_triton_on_cuda,
    "triton.backends.amd.driver": _adapt_triton_on_rocm,
    "cuda.bindings.driver": _adapt_cuda_python,
    "jax._src.xla_bridge": _adapt_jax,
}
