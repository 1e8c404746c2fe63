"""Breaks, in turn and in each way, each file of /proc that a backend's signs read."""

import builtins
import os
import shutil

from lazyaccel._fork.tracker import read_signs
from lazyaccel._host import process
from support import faults


def break_each_file(backend, copy):
    def sign():
        process._last_libraries.code_size = None
        try:
            return read_signs(backend, process.Process())
        except OSError:
            return "cannot tell"

    def instead(function, path):
        return lambda given, *rest, **options: function(
            copy if given == path else given, *rest, **options
        )

    paths = faults.paths_touched(sign, "/proc/self")
    for path in paths:
        if os.path.isfile(path):
            shutil.copyfile(path, copy)
        for fault in sorted(set(faults.FILE_FAULTS) - {"fifo"}):
            with (
                faults.broken(copy, fault),
                faults.replacing(builtins, "open", instead(open, path)),
                faults.replacing(os, "listdir", instead(os.listdir, path)),
            ):
                # A thread whose file is missing has ended, and takes its sign with it.
                assert sign() or (fault == "missing" and path.endswith("comm")), (path, fault)
    return paths
