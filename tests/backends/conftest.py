import ctypes.util
import os
import re
from pathlib import Path

import pytest

from support import native
from support.running import TESTS, shown


@pytest.fixture(scope="session")
def real_loader():
    """The path of the real Level Zero loader."""
    if not ctypes.util.find_library("ze_loader") or os.path.exists("/dev/dri"):
        pytest.skip("needs Debian's libze1, and no GPU")
    load = "import ctypes, lazyaccel; ctypes.CDLL('libze_loader.so.1')"
    return Path(shown(load, "show(lazyaccel.Process().libraries('libze_loader'))")[0])


@pytest.fixture(scope="session")
def stand_in_driver_folder(real_loader, tmp_path_factory):
    source = (TESTS / "support/level_zero.c").read_text()
    wanted = set(re.findall(r"ze[st]?Get\w+ProcAddrTable", real_loader.read_text("latin-1")))
    empty = [f"-Wl,--defsym,{name}=empty_table" for name in wanted if name not in source]
    driver = tmp_path_factory.mktemp("stand-in") / "libze_intel_gpu.so.1"
    return native.library(driver, source, *empty).parent
