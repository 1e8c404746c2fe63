"""Python imports this as it starts, when its folder is on PYTHONPATH. Any Python may read it."""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _begin():  # type: () -> None
    theirs = set(sys.modules)
    from importlib import import_module, util

    # By its path, since this Python may have no lazyaccel, or an older one.
    home = os.path.dirname(os.path.dirname(os.path.dirname(_HERE)))
    name = os.path.basename(home)
    spec = util.spec_from_file_location(name, os.path.join(home, "__init__.py"))
    if spec and spec.loader and name not in sys.modules:
        sys.modules[name] = util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    import_module(name + "._tools.startup").begin(theirs)


sys.path[:] = [entry for entry in sys.path if entry != _HERE]
if sys.version_info >= (3, 10):  # noqa: UP036
    _begin()

# The one that this hides. If there is none, Python takes the ImportError as it always does.
del sys.modules[__name__]
__import__(__name__)
