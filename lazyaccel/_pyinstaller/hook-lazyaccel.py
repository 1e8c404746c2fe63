"""Backends and tools are imported by name, and the bindings only if the program has them too."""

from PyInstaller.utils.hooks import collect_submodules

hiddenimports = collect_submodules("lazyaccel", lambda name: "_pyinstaller" not in name)
excludedimports = ["cloudpickle", "cuda", "pyopencl", "pytest", "torch", "typing_extensions"]
