"""Ways for a fresh process to harm itself and its own files."""

import builtins
import contextlib
import os
import resource
import sys

FILE_FAULTS = ("missing", "empty", "truncated", "binary", "unreadable", "folder", "fifo", "loop")


@contextlib.contextmanager
def only_descriptors(free):
    """Leave this many descriptors free, until the block ends or the function it gives is called."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, limits[1]))
    held = []
    with contextlib.suppress(OSError):
        while True:
            held.append(os.dup(2))
    for _ in range(free):
        os.close(held.pop())

    def recover():
        while held:
            os.close(held.pop())
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)

    try:
        yield recover
    finally:
        recover()


@contextlib.contextmanager
def replacing(owner, name, value):
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def paths_touched(action, top):
    """Each path under `top` that `action` reads, lists or asks about, even if it is not there."""
    touched = set()

    def recording(function):
        def call(path, *arguments, **options):
            touched.add(os.path.normpath(str(path)))
            return function(path, *arguments, **options)

        return call

    with contextlib.ExitStack() as stack:
        calls = [(os, name) for name in ("open", "listdir", "readlink", "access", "stat")]
        for owner, name in (*calls, (builtins, "open")):
            stack.enter_context(replacing(owner, name, recording(getattr(owner, name))))
        action()
    return sorted(path for path in touched if path.startswith(f"{top}/"))


@contextlib.contextmanager
def broken(path, fault):
    """Put a fault in a path's place, whatever was there."""
    content, aside = b"1\n", f"{path}~"
    if os.path.isfile(path):
        with open(path, "rb") as file:
            content = file.read()
    if existed := os.path.lexists(path):
        os.rename(path, aside)
    if fault == "folder" or (fault == "unreadable" and os.path.isdir(aside)):
        os.mkdir(path)
    elif fault == "fifo":
        os.mkfifo(path)
    elif fault == "loop":
        os.symlink(path, path)
    elif fault != "missing":
        faulty = {
            "empty": b"",
            "truncated": content[: len(content) // 2],
            "binary": b"\xff\0\x80\1",
        }
        with open(path, "wb") as file:
            file.write(faulty.get(fault, content))
    if fault == "unreadable":
        os.chmod(path, 0)
    try:
        yield
    finally:
        if fault != "missing":
            (os.rmdir if os.path.isdir(path) else os.remove)(path)
        if existed:
            os.rename(aside, path)


def each_file_broken(ask, top):
    """Ask with each file that it reads broken in each way. Return them, and how many mattered."""
    healthy, mattered = ask(), set()
    paths = [path for path in paths_touched(ask, top) if os.path.isdir(os.path.dirname(path))]
    for path in paths:
        for fault in FILE_FAULTS:
            with broken(path, fault):
                try:
                    if ask() != healthy:
                        mattered.add(path)
                except Exception as error:
                    raise AssertionError(f"with {path} {fault}") from error
    assert ask() == healthy
    return [os.path.relpath(path, top) for path in paths], len(mattered)


class Interruptions:
    """Raises KeyboardInterrupt at the Nth place in lazyaccel where Python could deliver Ctrl-C.

    That is as a function begins, or as a call into C returns.
    """

    def __init__(self, number):
        self.left = number
        self._home = os.path.dirname(sys.modules["lazyaccel"].__file__)

    def __enter__(self):
        sys.setprofile(self._see)
        return self

    def __exit__(self, kind, error, traceback):
        sys.setprofile(None)
        return kind is KeyboardInterrupt

    def _see(self, frame, event, function):
        # Newer Pythons report closing a generator as a call, though no signal is handled there.
        is_ours = frame.f_code.co_filename.startswith(self._home) and not _is_resumed(frame, event)
        if is_ours and (event == "call" or (event == "c_return" and not _is_entry(function))):
            self.left -= 1
            if self.left == -1:
                raise KeyboardInterrupt


def _is_resumed(frame, event):
    return event == "call" and frame.f_code.co_name == "<genexpr>"


def _is_entry(function):
    return function.__name__ == "__enter__"  # A lock's own, which `with` is meant to make safe.
