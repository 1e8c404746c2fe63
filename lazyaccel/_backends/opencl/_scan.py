"""Lists the installed OpenCL drivers as the ICD loader would find them.

The search order, which is that of pyopencl's own loader (OCL-dev/ocl-icd, ocl_icd_loader.c):

1. The libraries in OCL_ICD_FILENAMES.
2. OCL_ICD_VENDORS, if it names one .icd file or one library. The search ends there.
3. The .icd files in OCL_ICD_VENDORS, or else OPENCL_VENDOR_PATH, or else the default folders:
   /etc/OpenCL/vendors and a conda environment's own. Windows has the registry instead, and
   macOS one built-in driver.
4. The .icd files in the pyopencl wheel.
"""

import os
import sys
from stat import S_ISDIR

from ..._host import files, packages
from ..._host.cache import cached, once
from ..._host.guest import swallow
from ..._records import Device, Inventory

VARIABLES = ("OCL_ICD_FILENAMES", "OCL_ICD_VENDORS", "OPENCL_VENDOR_PATH")
ANSWER = "lazyaccel._backends.opencl._runtime:list_devices"  # a key in snapshots, not a module
_VENDORS = "/etc/OpenCL/vendors"


@once
def scan(*settings: str | None) -> Inventory:
    if not (named := ", ".join(drivers())):
        return Inventory("absent", "no OpenCL driver is installed")
    if not packages.is_installed("pyopencl"):
        return Inventory(
            "unknown", f"listing the devices of {named} needs pyopencl: install lazyaccel[opencl]"
        )
    from ..._child import ask

    answer = ask(ANSWER, f"{__package__}._runtime:list_devices", confined())
    if answer.failure:
        return Inventory("broken", f"the OpenCL child {answer.failure}")
    if not answer.value["devices"]:
        if errors := answer.value["errors"]:
            return Inventory("broken", f"OpenCL cannot list its devices: {errors[0]}")
        return Inventory("absent", f"no OpenCL driver offers a device (installed: {named})")
    devices = tuple(Device("opencl", **fields) for fields in answer.value["devices"])
    return Inventory("available", "", devices, answer.value["driver_version"])


def drivers() -> list[str]:
    """The library that each installed driver names."""
    return files.fact("opencl.drivers", _search)


def _search() -> list[str]:
    found = os.environ.get("OCL_ICD_FILENAMES", "").split(os.pathsep)
    chosen = os.environ.get("OCL_ICD_VENDORS")
    folder = os.environ.get("OPENCL_VENDOR_PATH")
    if chosen and not _is_folder(chosen):
        found.append(_one_driver(chosen, folder))
    else:
        folder = chosen or folder
        found += _in_folder(folder) if folder else _system_drivers()
        for package in packages.folders("pyopencl"):
            found += _in_folder(f"{package}/.libs")
    return list(dict.fromkeys(filter(None, found)))


def loadable_stems() -> tuple[str, ...]:
    """How the file names of the drivers that this process could have loaded begin."""
    return _stems(*map(os.environ.get, VARIABLES))


def confined() -> dict[str, str]:
    """The variables that make a real loader read the same folder of drivers as `files` does."""
    is_chosen = any(map(os.environ.get, ("OCL_ICD_VENDORS", "OPENCL_VENDOR_PATH")))
    # Not a missing folder: the loader would take that for a library's name.
    folder = _VENDORS if files.exists(_VENDORS) else ""
    return {} if is_chosen else files.redirected(OCL_ICD_VENDORS=folder)


@cached
def _stems(*variables: str | None) -> tuple[str, ...]:
    # The real loader ignores LAZYACCEL_ROOT, and the kernel shows a link's target.
    libraries = [*_search(), *_in_folder(_VENDORS)]
    libraries += [files.resolve_real(path) for path in libraries if os.path.isabs(path)]
    stems = {os.path.basename(path).partition(".so")[0] for path in libraries}
    return tuple(stem + ("" if stem.endswith(".dll") else ".so") for stem in stems if stem)


def _is_folder(path: str) -> bool:
    try:
        return S_ISDIR(os.stat(path).st_mode)
    except (OSError, ValueError) as error:
        swallow(error, strict=True)
        return False


def _one_driver(chosen: str, folder: str | None) -> str:
    if not chosen.endswith(".icd"):
        return chosen
    text = None
    if "/" not in chosen:
        text = (
            files.read_real(f"{folder}/{chosen}") if folder else files.read(f"{_VENDORS}/{chosen}")
        )
    return _parse_icd(text or files.read_real(chosen))


def _system_drivers() -> list[str]:
    names = (name for name in files.names(_VENDORS) if name.endswith(".icd"))
    found = [_parse_icd(files.read(f"{_VENDORS}/{name}")) for name in names]
    if files.platform() == "darwin":
        found.append("OpenCL.framework")
    elif files.platform() == "win32":
        found += _in_registry()
    return [*found, *_in_folder(files.location(sys.prefix + _VENDORS))]


def _in_folder(folder: str) -> list[str]:
    names = (name for name in files.names_real(folder) if name.endswith(".icd"))
    return [_parse_icd(files.read_real(f"{folder}/{name}")) for name in names]


def _parse_icd(text: str | None) -> str:
    library = (text or "").partition("\n")[0].strip()
    return library if library.isprintable() else ""


def _in_registry() -> list[str]:
    found: list[str] = []
    if sys.platform == "win32":
        import winreg

        def values(path: str) -> dict[str, object]:
            try:
                with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, path) as key:
                    count = winreg.QueryInfoKey(key)[1]
                    return dict(winreg.EnumValue(key, n)[:2] for n in range(count))
            except OSError as error:
                swallow(error, strict=True)
                return {}

        vendors = values(r"SOFTWARE\Khronos\OpenCL\Vendors")
        found += [library for library, disabled in vendors.items() if not disabled]
        # Current drivers register with their display adapter instead.
        adapters = r"SYSTEM\CurrentControlSet\Control\Class\{4d36e968-e325-11ce-bfc1-08002be10318}"
        for adapter in range(32):
            named = values(rf"{adapters}\{adapter:04}").get("OpenCLDriverName", [])
            found += named if isinstance(named, list) else [str(named)]
    return found
