"""Finds the packages whose main library cannot load.

    a package's main library --> the dynamic loader --> it links: no finding, and none of it ran
                                        |
                                        v  something is missing, replaced or off the path
                         a child imports the package --> it loads after all: no finding
                                        |
                                        v
                                    a finding

The second step is there because a package can load libraries by means that no loader foresees.
"""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from ..._backends import builds, device_code, registry
from ..._child import call
from ..._host import packages
from ..._host.cache import cached
from ..environment import indexes, installers
from ..environment.distributions import installed, providers, with_requirements
from ..vendors import Finding
from . import _loader

# The driver's own libraries come with no package, and its backend reports on them.
_DRIVER_LIBRARIES = ("libcuda.so", "libnvidia-", "libnvcuvid.so", "libnvoptix.so")
_TORCHS_LIBRARIES = ("libc10", "libtorch")
_GPU_LIBRARY = re.compile(r"lib(c10|torch|cu(?!rl|ps)|nv|nccl|npp|amd|hip|roc|rccl|MIOpen|sycl)")
_TORCH_SYMBOL = re.compile(r"_Z[A-Z]*(3c10|2at|5torch)")
_TOOLKIT_HOMES = ("CUDA_PATH", "CUDA_HOME", "CONDA_PREFIX", "ROCM_PATH", "ASCEND_HOME_PATH")
_USUAL_HOMES = ("/usr/local/cuda", "/opt/rocm", "/usr/local/Ascend/ascend-toolkit/latest")
# A package that requires one of the vendor's wheels knows where such wheels put their libraries.
_VENDORS_WHEELS = ("nvidia-cu", "cuda-toolkit", "cuda-pathfinder", "rocm")
# But these look there only when the program tells them to.
_LOADING_CALLS = {"onnxruntime": "onnxruntime.preload_dlls()"}
_CUDNN = "libcudnn"  # Only some models need it.


def stands_alone(package: str) -> bool:
    """Whether it reaches the device by itself, as ctranslate2 does and flash_attn does not."""

    def find() -> list[str] | None:
        owners = providers(package)
        return sorted({name for each in owners for name in each.frameworks()}) if owners else None

    needed = packages.fact(f"frameworks:{package}", find)
    if needed is None:  # Where no record says, it is taken for an extension of torch, as most are.
        return not (builds.is_installed("torch") or builds.build_of("torch"))
    return not needed


def findings(names: Sequence[str]) -> Iterator[Finding]:
    """Put each package's main library to the dynamic loader."""
    main: dict[str, list[str]] = {}
    for package in names:
        read = device_code.read_all(device_code.libraries_of(package), most_units=1)
        if damaged := [path for path, library in read.items() if library.is_damaged]:
            problem = f"{damaged[0]} cannot be read, so the build of {package} is not known."
            advice = f"Check the file's permissions, or reinstall {package}."
            yield Finding(None, "unreadable-library", problem, advice, False, package)
        elif _is_eager(package):
            main[package] = ([path for path in read if read[path].archs] or list(read))[:1]
        else:
            main[package] = _main_libraries(package, read)

    # An extension is loaded after torch, and uses the libraries that torch has brought.
    torch = main.pop("torch", [])
    if torch and (finding := _load("torch", torch, [])):
        yield finding
        if finding.is_fault:
            main = {package: main[package] for package in main if not _extends_torch(package)}
    before = [torch if _extends_torch(package) else [] for package in main]
    with ThreadPoolExecutor() as pool:
        yield from filter(None, pool.map(_load, main, main.values(), before))


def _is_eager(package: str) -> bool:
    """Whether it loads its main library as it is imported, on any machine."""
    bridges = (f"torch_{name}" for name in registry.backends())
    return package in (*indexes.TORCH_FAMILY, *builds.torch_add_ons(), *bridges)


def _extends_torch(package: str) -> bool:
    return package not in builds.PACKAGES and not stands_alone(package)


def _main_libraries(package: str, read: Mapping[str, device_code.Library]) -> list[str]:
    """The libraries of which one must load, for a package to use the devices that are here.

    That is the largest with code for them, or its namesake for another toolkit, as bitsandbytes
    has. The smaller ones are often optional, like onnxruntime's for TensorRT.
    """
    found: list[str] = []
    for backend in sorted({backend for library in read.values() for backend in library.archs}):
        is_meant = builds.is_built(backend, "torch" if _extends_torch(package) else package)
        if is_meant and registry.inventory(backend, masked=False).devices:
            stems = {p: re.sub(r"\d", "", p) for p in read if backend in read[p].archs}
            largest = next(iter(stems.values()))
            found += sorted((p for p in stems if stems[p] == largest), reverse=True)  # newest first
    return found


@cached
def _in_wheels() -> dict[str, str]:
    """Where each library of an installed wheel lies, by its name."""
    return {os.path.basename(p): p for each in installed().values() for p in each.libraries}


def _load(package: str, choices: Sequence[str], before: Sequence[str]) -> Finding | None:
    """What is wrong with the best of these libraries, if none of them loads."""
    found, wanted = [], []
    for path in choices:
        names = _opened_by_name(package, path)
        trace = _loader.trace([*before, path], names, _in_wheels())
        if trace is None or not (finding := _judge(package, path, trace)):
            return None
        found.append((len(trace.missing), finding))
        wanted.append([path, *(name for name in names if not name.startswith(_CUDNN))])
    if not found:
        return None
    _, finding = min(found, key=lambda each: (each[1].is_fault, each[0]))
    if finding.code == "missing-library" and len(found) > 1:
        problem = f"{finding.problem} Its builds for other versions cannot load either."
        finding = finding.replace(problem=problem)
    # No import mends a file, or gives torch a symbol, and an extension's would take seconds.
    is_for_another_torch = finding.code == "missing-symbol" and _extends_torch(package)
    is_in_doubt = finding.is_fault and not (
        is_for_another_torch or finding.code == "damaged-library"
    )
    if is_in_doubt and call(f"{_loader.__name__}:loads", package, wanted).get("value"):
        return None
    return finding


def _judge(package: str, path: str, trace: _loader.Trace) -> Finding | None:
    if trace.failure:
        advice = _how_to_restore() or "Reinstall the package that the library came with."
        problem = f"{package} cannot load: {trace.failure}."
        return Finding(None, "damaged-library", problem, advice, True, package)
    missing = [name for name in trace.missing if not name.startswith(_DRIVER_LIBRARIES)]
    linked = os.fsdecode(b" ".join(_loader.tables(path).needed)).split()
    # torchao and torchcodec link to torch without requiring it.
    uses_torch = _extends_torch(package) or any(n.startswith(_TORCHS_LIBRARIES) for n in linked)
    if essential := [name for name in missing if name in linked or not name.startswith(_CUDNN)]:
        is_the_systems = not any(map(_GPU_LIBRARY.match, essential)) and not _how_to_restore()
        # vLLM brings torchcodec, and works without the FFmpeg that torchcodec needs.
        is_optional = uses_torch and is_the_systems and not _is_eager(package)
        return _missing(package, essential).replace(is_fault=not is_optional)
    borrowed = () if uses_torch or package == "torch" else trace.borrowed  # torch loads them.
    finding = _mismatch(package, path, trace) or _off_the_path(package, borrowed)
    if finding or not missing:
        return finding
    finding = _missing(package, missing)
    return finding.replace(problem=f"For some models, {finding.problem}", is_fault=False)


def _opened_by_name(package: str, path: str) -> list[str]:
    """The libraries that a package opens at its first kernel, without linking to them."""
    if package == "torch":
        return []
    if package == "cupy":  # It builds the name at run time, and looks in the toolkit's home too.
        toolkit = (builds.toolkit("cuda", package) or "").partition(".")[0]
        name = f"libnvrtc.so.{toolkit}"
        return [name] if toolkit >= "12" and not _folder_of_toolkit(name) else []
    # Other names, such as NCCL's, are for features that many programs never use.
    names = _loader.names_in(path, rb"lib(?:cublas|hipblas|rocblas|cudnn)\.so\.\d+")
    stems = [name.partition(".")[0] for name in names]
    names = [name for name, stem in zip(names, stems, strict=True) if stems.count(stem) == 1]
    # A wheel that bundles cuDNN gets only its front, which opens the rest.
    for needed in _loader.tables(path).needed:
        if front := re.fullmatch(rb"libcudnn-\w+\.so\.(\d+).*", needed):
            major = int(front[1])
            names.append(f"libcudnn_ops{'_infer' * (major < 9)}.so.{major}")
    return names


def _off_the_path(package: str, borrowed: Sequence[str]) -> Finding | None:
    """Libraries that only another wheel has, in a folder of which the package knows nothing."""
    loading_call = _LOADING_CALLS.get(package)
    borrowed = borrowed if loading_call else _out_of_reach(package, borrowed)
    if not borrowed:
        return None
    folders = ":".join(dict.fromkeys(os.path.dirname(_in_wheels()[name]) for name in borrowed))
    problem = f"{package} needs {_listed(borrowed)}, and does not look in the wheel that has it."
    advice = f"Add {folders} to LD_LIBRARY_PATH before Python starts."
    if loading_call:
        advice = f"Call `{loading_call}` before using it, if the program does not yet. Or: {advice}"
    # Importing torch loads the libraries of the wheels that it requires, for all to use.
    toolkit = (builds.toolkit("cuda", "torch") or "").partition(".")[0]
    essential = [name for name in borrowed if not name.startswith(_CUDNN)]
    has_torch = toolkit and all(name.endswith(f".so.{toolkit}") for name in essential)
    advice += " Importing torch first may serve too." if has_torch else ""
    is_fault = bool(essential) and not (loading_call or has_torch)
    return Finding(None, "off-the-path", problem, advice, is_fault, package)


def _out_of_reach(package: str, borrowed: Sequence[str]) -> list[str]:
    """A package is trusted to find the libraries of the wheels that it asks for."""
    known = set()
    for each in providers(package):
        known |= each.mentions() | {other.name for other in with_requirements(each)}
    if any(name.startswith(_VENDORS_WHEELS) for name in known):
        return []
    reached = {path for name in known & installed().keys() for path in installed()[name].libraries}
    return [name for name in borrowed if _in_wheels()[name] not in reached]


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)


def _how_to_restore(name: str = "") -> str:
    """The cure for wheels that have lost this library or part of it; without a name, any."""
    commands = dict.fromkeys(
        installers.restore(each.name, each.version, indexes.address_of(each.version))
        for each in installed().values()
        for path in each.libraries
        if name in ("", os.path.basename(path)) and each.has_lost_part_of(path)
    )
    return f"Files were deleted or cut short. Run {' and '.join(commands)}." if commands else ""


def _missing(package: str, names: Sequence[str]) -> Finding:
    problem = (
        f"{package} needs {_listed(names)}, which neither the loader nor any installed wheel has."
    )
    stem = names[0].partition(".so")[0]
    if restoring := _how_to_restore(names[0]):
        advice = restoring
    elif package != "torch" and any(name.startswith(_TORCHS_LIBRARIES) for name in names):
        advice = (
            "It was built for another kind of torch, such as CUDA's where this one is for the CPU. "
            f"Install torch and {package} together, from the same index."
        )
    elif folder := _folder_of_toolkit(names[0]):
        advice = f"Add {folder} to LD_LIBRARY_PATH, or source the toolkit's own set-up script."
    elif other := next((name for name in _in_wheels() if name.startswith(f"{stem}.so.")), None):
        advice = (
            f"This environment has {other}, from another version of the toolkit. Install a build "
            f"of {package} for that version, or install {names[0]} and add its folder to "
            "LD_LIBRARY_PATH."
        )
    else:
        advice = (
            "Install it from the system's packages or the vendor's toolkit, and add its folder to "
            f"LD_LIBRARY_PATH. If {package} was installed without its dependencies, install those."
        )
    return Finding(None, "missing-library", problem, advice, True, package)


def _mismatch(package: str, path: str, trace: _loader.Trace) -> Finding | None:
    """A library that a variable puts in a wheel's place, or that lacks what the package calls."""
    # What replaces the libraries of an extension's torch has been said of torch already.
    is_extension = _extends_torch(package)
    replaced = [] if is_extension else _loader.replacements(trace, _in_wheels())
    # Most packages may count on symbols that a library loaded earlier has made global, so an
    # undefined one proves nothing in itself.
    symbols = trace.undefined_symbols() if replaced or package == "torch" else []
    if is_extension and any(name.startswith(b"libtorch") for name in _loader.tables(path).needed):
        symbols = list(filter(_TORCH_SYMBOL.match, trace.undefined_symbols()))
    lacks = trace.versions or [f"the symbol {symbol}" for symbol in symbols]
    if replaced:
        variable, other, name = replaced[0]
        # The package may yet load its own copy by its path, which only a preload overrules.
        makes = "makes" if lacks or variable == "LD_PRELOAD" else "may make"
        problem = f"{variable} {makes} {package} load {other} in place of its wheel's {name}."
        problem += f" It then cannot load, for want of {lacks[0]}." if lacks else ""
        advice = f"Take it out of {variable}" + ("." if lacks else ", unless that is meant.")
        return Finding(None, "replaced-library", problem, advice, bool(lacks), package)
    if not lacks:
        return None
    problem = f"{package} cannot load, because none of its libraries has {lacks[0]}."
    if trace.versions:
        advice = f"Upgrade that library, or install a build of {package} for this system."
    elif is_extension:
        advice = f"It was built for another torch. Install or compile {package} for this one."
    else:
        advice = f"Reinstall {package} together with its dependencies, in a fresh environment."
    return Finding(None, "missing-symbol", problem, advice, True, package)


def _folder_of_toolkit(name: str) -> str | None:
    homes = (*filter(None, map(os.environ.get, _TOOLKIT_HOMES)), *_USUAL_HOMES)
    folders = (f"{home}/{folder}" for home in homes for folder in ("lib64", "lib"))
    return next((folder for folder in folders if os.path.exists(f"{folder}/{name}")), None)
