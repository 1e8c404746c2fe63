"""Backends and tools are imported by name, and the bindings only if the program has them too."""

from PyInstaller.utils.hooks import collect_submodules

_ours = collect_submodules("lazyaccel", lambda name: "_pyinstaller" not in name)
hiddenimports = [*_ours, "cloudpickle"]
excludedimports = ["cuda", "pyopencl", "pytest", "torch", "typing_extensions"]
