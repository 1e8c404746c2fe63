"""Starts a runtime in a child, which shows the faults that no file gives away."""

import sys
from typing import Any

from ... import _detect
from ..._backends import registry
from ..._child import call
from ..._errors import InitError
from ..._host import files
from ..._host.cache import cached
from ..vendors import Finding
from . import _frameworks

_GENERAL_ADVICE = "Look for the driver's errors in `sudo dmesg`."
# Beside a visible device, only a management library says these, and the runtime knows better.
_HEARSAY = ("broken", "permission", "no-fabric")


def judge(name: str, findings: list[Finding]) -> list[Finding]:
    """A backend's findings on the machine, as they stand once its runtime has been tried."""
    faults = [each for each in findings if each.is_fault]
    if any(each.code not in _HEARSAY for each in faults) or not (tried := outcome(name)):
        return findings
    if isinstance(tried, Finding):
        return findings if faults else [*findings, tried]
    return [_overruled(each) if each.is_fault else each for each in findings]


def _overruled(finding: Finding) -> Finding:
    advice = f"Yet the runtime started in a child. If a program does fail: {finding.advice}"
    return finding.replace(advice=advice, is_fault=False)


@cached
def outcome(name: str) -> Finding | bool:
    """Why the runtime does not start; or else True, or False if it was not tried."""
    if not _is_worth_trying(name):
        return False
    # Under a root, a child would start this machine's runtime and not that one's.
    match files.fact(f"trial:{name}", lambda: None if files.root() else _try(name)):
        case {"error": str(error), "advice": str(advice)}:
            problem = f"The runtime was started in a child process, and {error}."
            return Finding(name, "cannot-start", problem, advice)
        case {"devices": int()}:
            return True
    return False


def _is_worth_trying(name: str) -> bool:
    backend = registry.get(name)
    tools = backend.tools()
    if backend.last_resort or not tools.list_devices or not registry.inventory(name).visible:
        return False  # A last resort's devices came from its runtime already.
    if _detect.built_by(name):
        return bool(backend.scan(False).devices)  # Or else another vendor's torch poses as it.
    # Nobody may want the processor's GPU, or one that no framework supports.
    return _frameworks.has_builds(name) and not (tools.is_integrated and tools.is_integrated())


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
    tools = registry.get(name).tools()
    assert tools.list_devices is not None
    try:
        if devices := tools.list_devices():
            return {"devices": len(devices)}
        raise InitError("it lists no device")
    except InitError as error:
        text = str(error).partition(". ")[0]  # The rest may send the reader to doctor.
        return _failed(f"it refused: {text}", tools.explain(error) if tools.explain else "")
    except Exception:  # Often no runtime is installed but a framework's own.
        return None


def _failed(error: str, advice: str) -> dict[str, str]:
    advice = advice or _GENERAL_ADVICE
    if sys.platform == "linux":
        import resource

        if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
            advice = (
                f"This process may have only {round(limit / 2**30, 1):g} GiB of address space, and "
                "a GPU's runtime reserves far more than it uses. Run `ulimit -v unlimited`, or ask "
                f"the batch system to limit resident memory instead. If it still fails: {advice}"
            )
    return {"error": error, "advice": advice}
