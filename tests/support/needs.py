"""What a test may need of the platform: marks for a test, and functions for a fixture."""

import importlib.metadata
import importlib.util
import os
import shutil
import sys

import pytest

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX")
windows = pytest.mark.skipif(os.name != "nt", reason="needs Windows")
not_linux = pytest.mark.skipif(sys.platform == "linux", reason="needs Windows or macOS")
# Not find_spec, which would import the `cuda` package that other tests replace.
cuda_python = pytest.mark.skipif(
    not any(importlib.metadata.distributions(name="cuda-bindings")), reason="needs cuda-python"
)


def module(name):
    if importlib.util.find_spec(name) is None:
        pytest.skip(f"needs {name}")


def compiler():
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("needs Linux and a C compiler")
