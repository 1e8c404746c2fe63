"""Runs a Python program in this process, as the `python` command would have."""

import builtins
import io
import os
import pkgutil
import runpy
import sys
from importlib.machinery import SourceFileLoader
from types import ModuleType


def _look_first_in(folder: str) -> None:
    """Replace the entry that `python` put on the path for the script that is running now."""
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path[0] = folder


def run(target: str, arguments: list[str], *, is_module: bool) -> int:
    """Return the exit code. SystemExit and KeyboardInterrupt are left to the interpreter."""
    main = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    is_script = not is_module and pkgutil.get_importer(target) is None
    source = _read(target) if is_script else b""
    # For good, unlike runpy's public functions: threads and atexit hooks outlive the last line.
    sys.modules["__main__"] = main
    sys.argv = ["-m" if is_module else target, *arguments]
    run_module = runpy._run_module_as_main  # type: ignore[attr-defined]
    try:
        if is_module:
            _look_first_in(os.getcwd())
            run_module(target)
        elif is_script:
            path = os.path.abspath(target)
            _look_first_in(os.path.dirname(os.path.realpath(path)))
            loader = SourceFileLoader("__main__", path)
            vars(main).update(__file__=path, __cached__=None, __loader__=loader)
            exec(compile(source, path, "exec", dont_inherit=True), vars(main))
        else:  # a folder or a zip file with a __main__.py
            _look_first_in(os.path.abspath(target))
            if sys.path[0] != os.path.abspath(target):
                sys.path.insert(0, os.path.abspath(target))
            run_module("__main__", alter_argv=False)
    except (SystemExit, KeyboardInterrupt):
        raise
    except BaseException as error:
        theirs = error.__traceback__ and error.__traceback__.tb_next
        sys.excepthook(type(error), error.with_traceback(theirs), theirs)
        return 1
    return 0


def _read(path: str) -> bytes:
    try:
        with io.open_code(os.path.abspath(path)) as file:
            return file.read()
    except OSError as error:
        raise ValueError(f"cannot run {path!r}: {error.strerror}") from None
