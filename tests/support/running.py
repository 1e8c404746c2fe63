"""Runs code in a fresh Python, since a started runtime can never be stopped."""

import json
import os
import shutil
import subprocess
import sys
import textwrap

# Root passes every access() check, and NVIDIA's libcuda would create /dev/nvidiactl as root.
IS_ROOT = sys.platform == "linux" and os.geteuid() == 0
AS_USER = (
    ["setpriv", "--bounding-set=-all", "--inh-caps=-all"]
    if IS_ROOT and shutil.which("setpriv")
    else []
)

PRELUDE = """\
import json, os, sys
def show(value):
    print(json.dumps(value, default=vars), flush=True)
def forked(function, seconds=5):
    '''What a forked child's function returns, or the name of the signal that ends it.'''
    import signal
    reader, writer = os.pipe()
    pid = os.fork()
    if pid == 0:
        try:
            signal.alarm(seconds)
            try:
                result = function()
            except Exception as error:
                result = f"{type(error).__name__}: {error}"
            os.write(writer, json.dumps(result, default=vars).encode())
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader) as pipe:
        text = pipe.read()
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    return signal.Signals(-code).name if code else json.loads(text)
"""


def run(*arguments, python=sys.executable, env=None, timeout=120, **options):
    """Run `python ARGUMENTS` without root's powers. `env` adds to the test's own environment."""
    variables = {name: str(value) for name, value in {**os.environ, **(env or {})}.items()}
    return subprocess.run(
        [*AS_USER, python, *map(str, arguments)],
        env=variables,
        capture_output=True,
        text=True,
        timeout=timeout,
        **options,
    )


def cli(*arguments, **options):
    return run("-m", "lazyaccel", *arguments, **options)


def shown(*code, **options):
    """Run pieces of code, and return what they passed to `show()`. They may call `forked()`."""
    done = run("-c", "\n".join([PRELUDE, *map(textwrap.dedent, code)]), **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)
