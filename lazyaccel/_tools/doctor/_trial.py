"""Starts a runtime in a child, which shows the faults that no file gives away."""

import sys
from typing import Any

from ..._backends import registry
from ..._child import call
from ..._errors import InitError
from ..._host import files
from ..._host.cache import cached
from ..vendors import Finding

_GENERAL_ADVICE = "Look for the driver's errors in `sudo dmesg`."


@cached
def outcome(name: str) -> Finding | bool:
    """Why the runtime does not start; or else True, or False if it could not be tried."""
    # Under a root, a child would start this machine's runtime and not that one's.
    match files.fact(f"trial:{name}", lambda: None if files.root() else _try(name)):
        case {"error": str(error), "advice": str(advice)}:
            problem = f"The runtime was started in a child process, and {error}."
            return Finding(name, "cannot-start", problem, advice)
        case {"devices": int()}:
            return True
    return False


def _try(name: str) -> Any:
    answer = call(f"{__name__}:start", name)
    if "value" in answer:
        return answer["value"]
    if "failure" in call("os:getpid"):  # No child can run, so the runtime is not to blame.
        return None
    advice = f"{_GENERAL_ADVICE} If it is only slow, raise LAZYACCEL_TIMEOUT."
    return _failed(f"the child {answer['failure']}", advice)


def start(name: str) -> dict[str, Any] | None:
    """Runs in the child."""
    try:
        tools = registry.get(name).tools()
        devices = tools.list_devices() if tools.list_devices else None
    except InitError as error:
        text = str(error).partition(". ")[0]  # The rest may send the reader to doctor.
        return _failed(f"it refused: {text}", tools.explain(error) if tools.explain else "")
    except Exception:  # Often no runtime is installed but a framework's own.
        return None
    if devices == []:
        text = "it lists no device"
        return _failed(text, tools.explain(InitError(text)) if tools.explain else "")
    return {"devices": len(devices)} if devices else None


def _failed(error: str, advice: str) -> dict[str, str]:
    advice = advice or _GENERAL_ADVICE
    if sys.platform == "linux":
        import resource

        if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
            advice = (
                f"This process may have only {limit / 2**30:.3g} GiB of address space, and a GPU's "
                "runtime reserves far more than it uses. Run `ulimit -v unlimited`, or ask the "
                f"batch system to limit resident memory instead. If it still fails: {advice}"
            )
    return {"error": error, "advice": advice}
