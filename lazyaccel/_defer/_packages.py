"""The packages beside torch that take more than a row of the table."""

import sys
from collections.abc import Hashable
from functools import partial
from typing import Any

from ._intercept import Interception
from ._questions import Package, let_through

_TRITON_QUESTIONS = {
    "get_device_properties": "lasting",
    "get_device_capability": "lasting",
    "get_current_device": "idle",
}
# These need no driver, or follow load_binary and must not be slowed.
_TRITON_LEFT_ALONE = ("launch", "build_signature_metadata")


def adapt_triton_on_cuda(package: Package) -> None:
    """triton builds its native functions at first use. They expect a driver that has started."""
    module = package.row.module
    utils_class = sys.modules[module].CudaUtils

    def adapt(utils: object) -> None:
        for name in list(vars(utils)):
            if name in _TRITON_QUESTIONS:
                package.defer(f"{module}:utils.{name}", _TRITON_QUESTIONS[name], owner=utils)
            elif name not in _TRITON_LEFT_ALONE:
                package.start_before(f"{module}:utils.{name}", owner=utils)

    def build(utils: object) -> None:
        assert constructor
        constructor.original(utils)
        if not package.has_ended:
            adapt(utils)

    package.install()
    if constructor := package.take(f"{module}:CudaUtils.__init__"):
        constructor.begin(build)
        if hasattr(utils_class, "instance"):
            adapt(utils_class.instance)


def adapt_triton_on_rocm(package: Package) -> None:
    """Loading these native functions starts ROCm, so that waits until one is really used."""
    module = package.row.module
    driver: Any = sys.modules[module]
    constructor = Interception(driver.HIPUtils, "__init__")
    launcher = Interception(driver.HIPLauncher, "__init__")

    def postpone(utils: Any) -> None:
        if not package.can_defer():
            return load(utils)
        if not vars(utils):
            utils.get_device_properties = lambda index: get(utils, "get_device_properties")(index)
            package.defer(f"{module}:utils.get_device_properties", "lasting", owner=utils)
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


def adapt_jax(package: Package) -> None:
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
