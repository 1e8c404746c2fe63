"""Python imports this as it starts, when its folder is on PYTHONPATH.

A program may start any Python, so the syntax here must suit even Python 2.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_PRIVATE = "_lazyaccel_launcher"


def _begin():  # type: () -> None
    preloaded = set(sys.modules)
    from _frozen_importlib import module_from_spec  # importlib.util takes milliseconds to load.

    home = os.path.dirname(os.path.dirname(os.path.dirname(_HERE)))
    name = os.path.basename(home)
    # Python has yet to put the script's folder on the path.
    script = "" if sys.argv[0] in ("", "-", "-c", "-m") else os.path.realpath(sys.argv[0])
    sys.path.insert(0, os.path.dirname(script))
    try:
        finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, None) for finder in finders)), None)
    finally:
        del sys.path[0]
    if not spec or os.path.dirname(os.path.realpath(spec.origin or home)) != os.path.realpath(home):
        # The name stays free for the program's own lazyaccel, which may be another version.
        sys.modules[_PRIVATE] = type(sys)(_PRIVATE)
        sys.modules[_PRIVATE].__path__ = [os.path.dirname(home)]
        name = _PRIVATE + "." + name
    elif name not in sys.modules:
        assert spec.loader is not None
        sys.modules[name] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    __import__(name + "._tools.run.startup", fromlist=["begin"]).begin(preloaded)


sys.path[:] = [entry for entry in sys.path if entry != _HERE]
if sys.version_info >= (3, 10):  # noqa: UP036
    _begin()

# Import the sitecustomize that this one hides. If there is none, Python ignores the ImportError.
# Keep a reference to this module, since Python 2 would otherwise empty it while it still runs.
_this = sys.modules.pop(__name__)
__import__(__name__)
