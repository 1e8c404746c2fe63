"""A runtime that only its framework can start: a loaded library, and an open node."""

import ctypes
import os
import sys

from prelude import forked, show

backend, library, node = sys.argv[1:]


def is_bad():
    import lazyaccel

    return lazyaccel.in_bad_fork(backend)


ctypes.CDLL(library)
with open(node):
    unseen = forked(is_bad)

import lazyaccel  # noqa: E402

ran = []
os.open("/dev/vfio/96", os.O_RDONLY)  # some other device's
lazyaccel.on_init(backend, lambda: ran.append(1))
try:
    lazyaccel.init(backend)
except lazyaccel.LazyAccelError as error:
    before = ["only its framework can" in str(error), list(ran), lazyaccel.is_fork_safe()]
os.open(node, os.O_RDONLY)
lazyaccel.init(backend)
hazards = [(each.backend, each.certain) for each in lazyaccel.fork_hazards()]
show([before, ran, hazards, forked(is_bad), unseen])
