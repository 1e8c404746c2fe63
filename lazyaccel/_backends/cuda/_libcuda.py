"""The libcuda that this process would use, and which builds it can run.

A child loads it, so the answer is the dynamic loader's own. Another calls cuInit, but only where
the files could not vouch for the library.
"""

from __future__ import annotations

import os
import sys

from ..._child import Answer, ask
from ..._host import files
from ..._host.cache import forget_answers, once
from ..._host.guest import hints
from ..._records import Inventory, Record
from . import _scan
from ._scan import FIRST_BRANCH, major

# Never plain libcuda.so, which is often the toolkit's stub.
SONAME = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
ANSWER = "lazyaccel._backends.cuda._libcuda:examine"  # a key in snapshots, not a module
START = "cuda.cuInit"  # likewise
_LOADED_VARIABLE = "LAZYACCEL_LOADED_LIBCUDA"
_STUB_LIBRARY = 34
_MISMATCHES = {803: "cuInit fails with error 803", 804: "the GPU has no forward compatibility"}


class Libcuda(Record):
    state: str  # "found", "stub", "missing" or "unknown"
    detail: str = ""  # why it is missing or unknown
    path: str = ""
    cuda_version: str = ""  # the newest CUDA that it implements, such as "13.2"
    branches: tuple[int, ...] = ()  # the kernel modules that it accepts, where it says

    @property
    def release(self) -> str | None:
        """The driver that it came with. A Jetson's and WSL's, libcuda.so.1.1, do not tell."""
        suffix = self.path.rpartition("/libcuda.so.")[2]
        return suffix if (major(suffix) or 0) >= min(FIRST_BRANCH.values()) else None


def _ask(key: str, function: str) -> Answer:
    """Call one of this module's functions in a child that has this process's libcuda."""
    return _ask_once(key, function, _scan.loaded_library())


@once
def _ask_once(key: str, function: str, loaded: str | None) -> Answer:
    env = {_LOADED_VARIABLE: loaded, "LD_LIBRARY_PATH": _scan.search_path() or None}
    return ask(key, f"{__name__}:{function}", env)


def find() -> Libcuda:
    answer = _ask(ANSWER, "examine")
    if answer.failure:
        return Libcuda("unknown", f"the child {answer.failure}")
    try:  # A snapshot's answer can hold anything.
        fields = dict(answer.value)
        branches = tuple(map(int, fields.pop("branches", ())))
        return Libcuda(**{name: str(text) for name, text in fields.items()}, branches=branches)
    except (TypeError, ValueError, OverflowError):
        return Libcuda("unknown", "the child's answer makes no sense")


def unusable(inventory: Inventory) -> str | None:
    """Why no package can start CUDA, in words after its name; None if it can, or nothing says."""
    library = find()
    if library.state == "missing":
        forget_answers()  # The program may yet load one by its path.
        return f"cannot load the driver's library: {library.detail}"
    if library.state == "stub":
        return f"would load {library.path}, which is the toolkit's stub and no driver"
    is_own = library.release is not None and library.release == inventory.driver_version
    if is_own or library.state != "found" or (code := _ask(START, "start").value) == 0:
        return None
    if library.release and is_wsl():
        return f"would load {library.path}, and WSL needs the Windows driver's libcuda"
    why = mismatch(library, inventory) or _MISMATCHES.get(code)
    return why and f"would load {library.path}, which does not match the kernel's driver: {why}"


def newest_cuda(inventory: Inventory) -> str | None:
    """The newest CUDA that can run here, such as "12.4" or "12.x"; None if nothing says."""
    library = find()
    if library.cuda_version and not mismatch(library, inventory):
        return library.cuda_version
    # "# R36 (release), REVISION: 4.3, ...". Before R38, a Jetson runs CUDA 12 at most.
    release = files.number((files.read("/etc/nv_tegra_release") or "")[3:5]) or 38
    return _cuda_of_branch(major(inventory.driver_version)) or ("12.x" if release < 38 else None)


def too_new(inventory: Inventory, toolkit: str) -> str | None:
    """Why a build for this CUDA version cannot run here; None if it can, or nothing says."""
    runs = newest_cuda(inventory)
    if runs is None or (major(runs) or 0) >= (major(toolkit) or 0):
        return None
    version = inventory.driver_version
    driver = f"driver {version}" if version and not is_jetson() else "the driver"
    return f"was built for CUDA {toolkit}, but {driver} runs only CUDA {runs}"


def mismatch(library: Libcuda, inventory: Inventory) -> str | None:
    """Why this libcuda cannot work with the kernel module; None if it can, or nothing says."""
    ours, kernel = library.release, inventory.driver_version
    if not ours or not kernel or is_jetson() or is_wsl() or _numbers(ours) == _numbers(kernel):
        return None
    if _numbers(ours) < _numbers(kernel):
        return "it is older than the module"
    if name := _scan.consumer_gpu(inventory):
        return f"the {name} has no forward compatibility"
    if library.branches and major(kernel) not in library.branches:
        return f"it accepts only the branches {', '.join(map(str, library.branches))}"
    if not library.branches and major(ours) == major(kernel) and "compat" not in library.path:
        return "the driver was upgraded, and the old module is still loaded"
    return None


def is_jetson() -> bool:
    return any(map(files.exists, ("/etc/nv_tegra_release", *_scan.JETSON_NODES)))


def is_wsl() -> bool:
    return files.exists("/dev/dxg")


def _cuda_of_branch(branch: int | None) -> str | None:
    """None outside the table: a Jetson's 35.3.1 is no branch, and CUDA 14's first is unknown."""
    newest = max((c for c, first in FIRST_BRANCH.items() if first <= (branch or 0)), default=None)
    return None if newest in (None, max(FIRST_BRANCH)) else f"{newest}.x"


def _numbers(version: str) -> list[int]:
    return [files.number(part) or 0 for part in version.split(".")]


# What follows runs only in a disposable child.


def _load() -> hints.Any:
    import ctypes

    loaded = os.environ.get(_LOADED_VARIABLE, "")
    return ctypes.CDLL(loaded if os.path.exists(loaded) else SONAME)


def start() -> int:
    """cuInit's result."""
    return int(_load().cuInit(0))


def examine() -> dict[str, hints.Any]:
    """The fields of a Libcuda."""
    import ctypes

    try:
        driver = _load()
    except OSError as error:
        return {"state": "missing", "detail": str(error)}
    path = _scan.loaded_library() or SONAME
    version = ctypes.c_int()
    code = driver.cuDriverGetVersion(ctypes.byref(version))
    if code == _STUB_LIBRARY:
        return {"state": "stub", "path": path}
    if code:
        return {"state": "unknown", "detail": f"cuDriverGetVersion failed with error {code}"}
    cuda_version = f"{version.value // 1000}.{version.value % 1000 // 10}"
    branches = _scan.compatibility(path)[1]
    return {"state": "found", "path": path, "cuda_version": cuda_version, "branches": branches}
