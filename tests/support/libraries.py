"""Builds libcuda files that only report a version, as the real one does before cuInit."""

import functools
import shutil
import subprocess
import sys

import pytest

_SOURCE = """
int cuDriverGetVersion(int *version) { *version = VERSION; return RESULT; }
int cuInit(unsigned flags) { return RESULT ? RESULT : 100; }
int cuDeviceGetCount(int *count) { return RESULT ? RESULT : 3; }
"""


def builder(tmp_path_factory):
    """A function that gives the folder of a libcuda.so.RELEASE, with its libcuda.so.1 link."""
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("needs Linux and a C compiler")

    @functools.cache
    def build(release, version=0, *, result=0):
        folder = tmp_path_factory.mktemp("libcuda")
        file = folder / f"libcuda.so.{release}".rstrip(".")
        options = [f"-DVERSION={version}", f"-DRESULT={result}", "-Wl,-soname,libcuda.so.1"]
        command = ["cc", "-shared", "-fPIC", *options, "-xc", "-", "-o", file]
        subprocess.run(command, input=_SOURCE, text=True, check=True)
        (folder / "libcuda.so.1").symlink_to(file.name)
        return folder

    return build
