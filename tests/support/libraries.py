"""Builds libcuda files that only report a version, as the real one does before cuInit."""

import functools

from . import native

_SOURCE = """
int cuDriverGetVersion(int *version) { *version = VERSION; return RESULT; }
int cuInit(unsigned flags) { return RESULT ? RESULT : 100; }
int cuDeviceGetCount(int *count) { return RESULT ? RESULT : 3; }
"""


def builder(tmp_path_factory):
    """A function that gives the folder of a libcuda.so.RELEASE, with its libcuda.so.1 link."""

    @functools.cache
    def build(release, version=0, *, result=0):
        folder = tmp_path_factory.mktemp("libcuda")
        file = folder / f"libcuda.so.{release}".rstrip(".")
        options = [f"-DVERSION={version}", f"-DRESULT={result}", "-Wl,-soname,libcuda.so.1"]
        native.library(file, _SOURCE, *options)
        (folder / "libcuda.so.1").symlink_to(file.name)
        return folder

    return build
