"""Forks on purpose, to see what becomes of the child. Only for use inside a disposable Child."""

import os
import signal
import sys
import time
from collections.abc import Callable

from ..._child.channel import Channel, pipe
from ..._child.child import ChildError, describe_exit

_ANSWER_LIMIT = 1 << 16


if sys.platform == "win32":

    def in_fork(function: Callable[[], bytes], seconds: float) -> bytes:
        raise ChildError("could not start: Windows has no fork")

else:

    def in_fork(function: Callable[[], bytes], seconds: float) -> bytes:
        """What `function` returns in a forked child. ChildError if the child dies or hangs."""
        endings: list[int] = []

        def is_alive() -> bool:
            if not endings and (status := os.waitpid(pid, os.WNOHANG))[0]:
                endings.append(os.waitstatus_to_exitcode(status[1]))
            return not endings

        # This process keeps the writing end too, so it is is_alive that ends the wait at a crash.
        reader, writer = pipe()
        channel = Channel(reader, writer, is_alive)
        pid = os.fork()
        if pid == 0:
            code = 1
            try:
                Channel(-1, writer).send(function())
                code = 0
            finally:
                os._exit(code)
        try:
            return channel.receive(_ANSWER_LIMIT, time.monotonic() + seconds)
        except TimeoutError:
            raise ChildError(f"hung for {seconds:.1f} s") from None
        except EOFError:
            raise ChildError(describe_exit(endings[0])) from None
        finally:
            if is_alive():
                os.kill(pid, signal.SIGKILL)
            channel.close()
