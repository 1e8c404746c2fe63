"""Variables through which a native library loads a tool, such as a profiler."""

import ctypes
import os
from collections.abc import Mapping

from . import elf


class Slot:
    """One such variable, and a library of Python functions to name in it.

    The name is a soname that no file can have. A program that inherits the variable finds nothing
    under it, where a path into /proc/self/fd would lead it to some file of its own. `os.environ`
    never shows it, so Python code sees the variable as free.
    """

    def __init__(self, variable: str, symbols: Mapping[str, int]) -> None:
        self._variable, self._soname = variable, f"{elf.NOWHERE}{variable.lower()}.so"
        elf.load(self._soname, symbols)
        self._getenv = ctypes.PyDLL(None).getenv
        self._getenv.restype = ctypes.c_char_p

    def take(self) -> None:
        """Name the library there. Raises OSError if somebody else's tool has the slot."""
        if self._holder() not in ("", self._soname):
            raise OSError(f"{self._variable} is in use by another tool")
        os.putenv(self._variable, self._soname)

    def release(self) -> None:
        if self._holder() == self._soname:
            os.unsetenv(self._variable)

    def _holder(self) -> str:
        return os.fsdecode(self._getenv(self._variable.encode()) or b"")
