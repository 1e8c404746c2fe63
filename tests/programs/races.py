"""What the tests of threads and forks run."""

import faulthandler
import os
import signal
import sys
import threading
import time

last_hooks = []  # They run between lazyaccel's hooks and the fork.
os.register_at_fork(before=lambda: [hook() for hook in last_hooks])
import lazyaccel  # noqa: E402


def in_child(function):
    """Run it in a fork, and fail, with every thread's stack, if it raises or hangs."""
    if (pid := os.fork()) == 0:
        faulthandler.register(signal.SIGALRM, chain=True), signal.alarm(40)
        try:
            os._exit(function() or 0)
        except BaseException:
            sys.excepthook(*sys.exc_info())
        os._exit(99)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert 0 <= code < 99, code
    return code


def in_thread(function):
    """Run it on another thread, which hangs on any lock that this one has left held."""
    results = []
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start(), thread.join()
    return results[0]


def acme():
    """A runtime that takes a moment to start, and shows no sign of it."""

    class Acme(lazyaccel.Backend):
        name = "acme"
        starts = 0

        def scan(self, details):
            return lazyaccel.Inventory("available", devices=(lazyaccel.Device("acme"),))

        def start(self):
            self.starts += 1
            time.sleep(0.001)

    lazyaccel.register(backend := Acme())
    return backend


def ask():
    assert lazyaccel.current(among=["rocm", "cuda"]) == "cuda"
    assert lazyaccel.device_count("cuda") == 2


def race(forks, also_in_child=int):
    """Two threads fork while others ask, refresh and initialize. Their children do all that too."""
    sys.setswitchinterval(0.0002)
    done, ran, queued, backend = threading.Event(), [], [], acme()

    def initialize():
        queued.append(None)
        lazyaccel.on_init("acme", lambda: ran.append(None))
        lazyaccel.init("acme")

    def look():
        lazyaccel.fork_hazards(), lazyaccel.safe_start_method(), lazyaccel.probe("xpu")

    def child():
        had_started = backend.starts
        ask(), also_in_child()
        if had_started:
            assert lazyaccel.in_bad_fork("acme")
        assert not lazyaccel.in_bad_fork("cuda")
        lazyaccel.init("acme", force=True)

    def repeat(action):
        while True:
            action()
            if done.wait(0.003):
                break

    def fork():
        for _ in range(forks // 2):
            in_child(child)

    actions = (ask, look, initialize, lambda: lazyaccel.refresh())
    others = [threading.Thread(target=repeat, args=[action]) for action in actions]
    forkers = [threading.Thread(target=fork) for _ in range(2)]
    [thread.start() for thread in (*others, *forkers)]
    [thread.join() for thread in forkers]
    done.set()
    [thread.join() for thread in others]
    assert (backend.starts, len(ran)) == (1, len(queued))
    return len(ran)
