"""cuda-python's driver calls, whose callers often leave cuInit to an earlier question."""

from typing import Any

from ._runtime import Runtime

# The others work before cuInit, or need a context or a handle, which only these can give.
_FIRST_CALLS = ("cuDevice", "cuCtx", "cuLibraryLoad", "cuMemGetAllocationGranularity")


def adapt(driver: Any) -> None:
    runtime = Runtime("cuda")
    for name in list(vars(driver)):
        if name.startswith(_FIRST_CALLS):
            runtime.use(driver, name)
