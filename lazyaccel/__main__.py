import os
import sys

# `python -m` puts the current folder first, where a user's random.py would replace the real one.
if sys.path and os.path.isdir(sys.path[0]) and os.path.samefile(sys.path[0], os.curdir):
    _standard = os.path.dirname(os.__file__)
    _homes = (_standard, os.path.join(_standard, "lib-dynload"))
    _last = max((index for index, entry in enumerate(sys.path) if entry in _homes), default=0)
    sys.path.insert(_last, sys.path.pop(0))

from .cli import main

sys.exit(main())
