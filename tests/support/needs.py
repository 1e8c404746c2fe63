"""What a test may need of the platform: marks for a test, and functions for a fixture."""

import importlib.util
import os
import shutil
import sys

import pytest


def _is_installed(name):
    try:
        return importlib.util.find_spec(name) is not None
    except ModuleNotFoundError:  # its parent package
        return False


linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX")
windows = pytest.mark.skipif(os.name != "nt", reason="needs Windows")
not_linux = pytest.mark.skipif(sys.platform == "linux", reason="needs Windows or macOS")
cuda_python = pytest.mark.skipif(not _is_installed("cuda.bindings"), reason="needs cuda-python")


def module(name):
    if not _is_installed(name):
        pytest.skip(f"needs {name}")


def compiler():
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("needs Linux and a C compiler")
