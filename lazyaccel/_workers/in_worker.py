"""A worker's side of the pool.

It is sent calls until an empty message: its settings, its imports, the initializer, and then jobs.
It acknowledges each with an empty message, and then replies with the outcome. `import_as_worker` is
sent as None, because a vendored lazyaccel has another name here.
"""

import gc
import os
import pickle
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import resource_tracker
from typing import Any

from .._channel import Channel, Closed
from .sending import import_as_worker, pickled

MESSAGE_LIMIT = 1 << 40  # Arguments and results are the user's own, and may fill the memory.
LIGHT, HEAVY = b"L", b"H"  # A call's first byte. The pickled (function, args, kwargs) follows.
RETURNED, RAISED = b"R", b"X"  # A reply's: then the value, or (traceback, pickled exception).


def serve(channel: Channel, has_tracker_as_input: bool = False) -> None:
    if has_tracker_as_input:  # The parent's cleans up what a killed job leaves, as under "spawn".
        resource_tracker._resource_tracker._fd = os.dup(0)  # type: ignore[attr-defined]
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), 0)
    with suppress(Closed):
        # In a list, a large message can be freed before its job runs.
        while (inbox := [channel.receive(MESSAGE_LIMIT)])[0]:
            channel.send(b"")
            is_heavy = inbox[0].startswith(HEAVY)
            reply = _run(inbox)
            if is_heavy:
                gc.collect()  # The reply hands this job's memory to the next.
            flush_output()
            channel.send(reply)
            del reply


def encode(mark: bytes, value: object) -> bytes:
    return pickled(value, prefix=mark)


def decode(message: bytes) -> Any:
    return pickle.loads(memoryview(message)[1:])


def initialize(initializer: Callable[..., object], arguments: tuple[Any, ...]) -> None:
    initializer(*arguments)  # What it returns need not be picklable.


def run_chunk(function: Callable[..., Any], chunk: list[tuple[Any, ...]]) -> list[Any]:
    return [function(*arguments) for arguments in chunk]


def _run(inbox: list[bytes]) -> bytes:
    try:
        function, args, kwargs = decode(inbox.pop())
        return encode(RETURNED, (function or import_as_worker)(*args, **kwargs))
    except BaseException as error:
        text = "".join(traceback.format_exception(error))
        try:
            itself = encode(RAISED, error)
        except Exception:
            itself = b""
        return encode(RAISED, (text, itself))


def flush_output() -> None:
    """Get a job's output out before its result, and before a later job can crash."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):  # closed, None, or whatever a job has put there
            stream.flush()
