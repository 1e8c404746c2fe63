"""Raises a real signal at each line of an action in turn, as a host's time limit might."""

import itertools
import signal
import sys

# These two catch OSError themselves, and lazyaccel cannot do without them.
_BEYOND_REACH = ("importlib", "subprocess")


class Deadline(TimeoutError):
    """What the host's handler raises. It fits `except OSError`, and every wider clause."""


def _handle(number, frame):
    del number, frame
    raise Deadline


def _is_within_reach(frame):
    while frame:
        if any(name in frame.f_globals.get("__name__", "") for name in _BEYOND_REACH):
            return False
        frame = frame.f_back
    return True


def _interrupt(action, line):
    """Signal at that line of the action. Return where it was, and whether the error arrived."""
    lines, places = itertools.count(), []

    def trace(frame, event, argument):
        if event == "call" and not _is_within_reach(frame):
            return None
        if event == "line" and next(lines) == line:
            places.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
            signal.raise_signal(signal.SIGUSR1)
            while True:  # until Python has run the handler
                pass
        return trace

    sys.settrace(trace)
    try:
        action()
    except Deadline:
        return places[0], True
    finally:
        sys.settrace(None)
    return next(iter(places), None), False


def at_each_line(action, prepare=int, step=1):
    """Return how many lines were tried, and those where the error was lost or did harm."""
    signal.signal(signal.SIGUSR1, _handle)
    expected, faults = action(), set()
    tried = 0
    while True:
        prepare()
        place, has_arrived = _interrupt(action, tried * step)
        if place is None:
            return tried, sorted(faults)
        if not has_arrived:
            faults.add(f"swallowed at {place}")
        if action() != expected:
            faults.add(f"a wrong answer after {place}")
        tried += 1
