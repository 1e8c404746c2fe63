"""Raises a real signal at each line of an action in turn, as a host's time limit might."""

import functools
import itertools
import linecache
import re
import signal
import sys

# These two catch OSError themselves, and lazyaccel cannot do without them.
_BEYOND_REACH = ("importlib", "subprocess")


class Deadline(TimeoutError):
    """It fits `except OSError`, and every wider clause."""


class TooLong(RuntimeError):
    """It fits the clauses for torch's errors, which are the base of lazyaccel's too."""


#: What the handler raises, each in its turn.
KINDS = (Deadline, OSError, TooLong, ValueError, SystemExit, Exception, TimeoutError)
#: Those that can be told from a plugin's own errors.
DISTINCT = (Deadline, TooLong, SystemExit, TimeoutError)


def _handle(error, *arguments):
    del arguments
    raise error


def _is_within_reach(frame):
    while frame:
        if any(name in frame.f_globals.get("__name__", "") for name in _BEYOND_REACH):
            return False
        frame = frame.f_back
    return True


def _expects(frame, error):
    """Whether the line parses a number, whose own ValueError no type tells from the handler's."""
    if not isinstance(error, ValueError):
        return False
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
    return re.search(r"\b(int|float)\(", line)


def _interrupt(action, line, error):
    """Signal at that line of the action. Return where it was, and whether the error arrived."""
    lines, places = itertools.count(), []

    def trace(frame, event, argument):
        if event == "call" and not _is_within_reach(frame):
            return None
        if event == "line" and not _expects(frame, error) and next(lines) == line:
            places.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
            signal.raise_signal(signal.SIGUSR1)
            while True:  # until Python has run the handler
                pass
        return trace

    signal.signal(signal.SIGUSR1, functools.partial(_handle, error))
    sys.settrace(trace)
    try:
        action()
    except BaseException as arrived:
        if arrived is not error:
            raise
        return places[0], True
    finally:
        sys.settrace(None)
    return next(iter(places), None), False


def at_each_line(action, prepare=int, step=1, kinds=KINDS):
    """Return how many lines were tried, and those where the error was lost or did harm."""
    expected, faults = action(), set()
    tried = 0
    while True:
        prepare()
        kind = kinds[tried % len(kinds)]
        place, has_arrived = _interrupt(action, tried * step, kind())
        if place is None:
            return tried, sorted(faults)
        if not has_arrived:
            faults.add(f"{kind.__name__} swallowed at {place}")
        if action() != expected:
            faults.add(f"a wrong answer after {kind.__name__} at {place}")
        tried += 1
