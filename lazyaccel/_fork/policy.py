"""Whether it is safe to fork, and what to do about a fork that is not."""

import os
import sys
import warnings
from _collections_abc import Iterable

from .._errors import UnsafeForkError, UnsafeForkWarning
from .._host.forks import no_fork
from .._host.guest import hints
from .._records import Hazard
from . import threads
from .advice import remedy
from .tracker import tracker

_POLICIES = ("ignore", "warn", "raise")
_policy = "ignore"
_auditing = False


def fork_hazards() -> tuple[Hazard, ...]:
    """Return a Hazard for each runtime that a child could not use if it were forked now.

    It does not matter who started the runtime. Hazards are only about devices, whereas
    `is_fork_safe()` also knows about libraries' thread pools.

    Example:
        >>> for hazard in lazyaccel.fork_hazards():
        ...     print(hazard.backend, hazard.evidence)
    """
    return tracker.hazards()


def is_fork_safe() -> bool:
    """Return whether a child that was forked now could use every runtime, and would not hang.

    It is false with any hazard, even an uncertain one. It is also false once a library has started
    threads that a child would wait for: those of JAX, TensorFlow, onnxruntime and Polars, and GNU
    OpenMP's unless `defer()` is on.

    Example:
        >>> lazyaccel.is_fork_safe()
        True
        >>> torch.cuda.is_available()
        True
        >>> lazyaccel.is_fork_safe()
        False
    """
    return not tracker.look() and not threads.obstacle()


def require_fork_safe() -> None:
    """Raise unless `is_fork_safe()`.

    Raises:
        UnsafeForkError: It is not safe to fork. The message gives the evidence.

    Example:
        >>> lazyaccel.require_fork_safe()  # just before the workers are forked
    """
    if hazards := fork_hazards():
        raise UnsafeForkError(_unsafe_message(hazards))
    if obstacle := threads.obstacle():
        raise UnsafeForkError(
            f"{obstacle}, and a forked child would wait for them for ever. Fork before that, or "
            'start the workers from lazyaccel.get_context() or "spawn".'
        )


def in_bad_fork(backend: str | None = None) -> bool:
    """Return whether this process inherited a hazard through a fork, by default of any backend.

    Raises:
        ValueError: The backend is unknown.

    Example:
        >>> device = "cpu" if lazyaccel.in_bad_fork() else lazyaccel.device_type()
    """
    return any(sign.stage == "inherited" for sign in tracker.look(backend).values())


def is_initialized(backend: str | None = None) -> bool:
    """Return whether anyone has started the backend's runtime in this process, by default any.

    A start that failed does not count, so use `is_fork_safe()` to decide about a fork.

    Raises:
        ValueError: The backend is unknown.

    Example:
        >>> lazyaccel.is_initialized("cuda")
        False
    """
    return any(sign.stage == "started" for sign in tracker.look(backend).values())


def on_unsafe_fork(policy: "hints.Policy") -> None:
    """Choose what `os.fork()` does when there is a hazard. `subprocess` is never affected.

    Raises:
        ValueError: The policy is not "ignore", "warn" or "raise".

    Example:
        >>> lazyaccel.on_unsafe_fork("raise")
    """
    global _policy, _auditing
    if policy not in _POLICIES:
        raise ValueError(f"unknown fork policy {policy!r}: choose from {', '.join(_POLICIES)}")
    with no_fork:
        _policy = policy
        if policy != "ignore" and not _auditing:
            # A fork hook's exception is ignored; an audit hook's stops the fork.
            sys.addaudithook(_audit)
            _auditing = True


def adopt_policy(variable: str) -> None:
    """Take the policy from a variable. A typo there must not make `import lazyaccel` fail."""
    try:
        on_unsafe_fork(os.environ[variable])  # type: ignore[arg-type]
    except ValueError as error:
        warnings.warn(f"{variable} is ignored: {error}", RuntimeWarning, stacklevel=2)


def describe(hazards: Iterable[Hazard]) -> str:
    """The evidence and the culprit of each hazard, for an error message."""
    lines, unwatched = [], False
    for hazard in hazards:
        lines.append(f"  {hazard.backend}: {hazard.evidence}")
        if hazard.origin is None:
            unwatched = True
        else:
            from .stacks import account

            lines += account(hazard.origin)
    if unwatched:
        lines.append(
            "To find the line that started it, run `lazyaccel trace your_script.py`, or call "
            "lazyaccel.watch() before any other import."
        )
    return "\n".join(lines)


def _unsafe_message(hazards: tuple[Hazard, ...]) -> str:
    verb = "has" if any(hazard.certain for hazard in hazards) else "may have"
    return (
        f"a device runtime {verb} started, so a forked child that uses the device can hang or "
        f"crash:\n{describe(hazards)}\n{remedy()}"
    )


def is_lasting_fork(event: str) -> bool:
    """Whether an audit event is a fork whose child goes on as Python. Call it from the hook."""
    if event != "os.forkpty":
        return event == "os.fork"
    # pexpect, and so IPython's `!command`, gets a terminal this way and then calls exec.
    caller = sys._getframe(2)
    if caller.f_back and caller.f_globals.get("__name__") == "pty":
        caller = caller.f_back
    return not any(name.startswith(("execl", "execv")) for name in caller.f_code.co_names)


def _audit(event: str, arguments: tuple[object, ...]) -> None:
    if is_lasting_fork(event) and _policy != "ignore" and (hazards := fork_hazards()):
        if _policy == "raise":
            raise UnsafeForkError(_unsafe_message(hazards))
        warnings.warn(UnsafeForkWarning(_unsafe_message(hazards)), stacklevel=2)
