"""What each installed package was built for, read from its files. Nothing is imported.

Each reader returns the backends, with the toolkit version where the files give one.
"""

import os
import sys

from .._host import files, hints, packages
from .._host.cache import cached
from .._records import Build
from .catalogue import ADDED, CATALOGUE

Toolkits = dict[str, str | None]

# How packages spell "no". Paddle's is the string 'False'.
_NO = ("", "None", "False", "OFF")
# The other frameworks compile kernels at run time, so what they ship sets no limit.
_PRECOMPILED = ("torch", "onnxruntime", "paddle")
_USUAL_LABELS = ("cu", "rocm", "git", "nv", "debian", "ubuntu", "computecanada", "with.pypi")
_TORCH_LIBRARIES = ("libtorch_cuda.so", "libtorch_hip.so", "torch_cuda.dll", "torch_hip.dll")


def is_built(backend: str, package: str) -> bool:
    """Whether a package is installed and was built for a backend, whose module is loaded."""
    ways = (CATALOGUE.get(backend) or ADDED[backend]).packages.get(package, ())
    if package not in PACKAGES and not ways:
        return backend in _code(package)
    is_possible = package in PACKAGES and (ways or backend in _READERS[package][1])
    if is_possible and backend in build_of(package):
        return True
    has_add_on = any(all(map(packages.is_installed, filter(None, way))) for way in ways)
    return has_add_on and (backend not in CATALOGUE or is_installed(package))


def is_extension(package: str) -> bool:
    """Whether a package that is not one of PACKAGES has device code."""
    return isinstance(package, str) and package not in PACKAGES and bool(_code(package))


@cached
def extensions() -> tuple[str, ...]:
    """Every installed package with device code, other than the frameworks."""

    def find() -> list[str]:
        from . import device_code

        frameworks = {*map(module_of, PACKAGES), *PARTS_OF_FRAMEWORKS}
        names = (name for name in device_code.candidates() if name not in frameworks)
        return list(filter(is_extension, names))

    # Asked again, so that a recording of a recording holds each one's code too.
    return tuple(filter(is_extension, packages.fact("extensions", find) or ()))


def describe(backend: str, package: str) -> Build:
    """All that is known of a package's build for a backend."""
    code = _code(package).get(backend, {})
    version = toolkit(backend, package) or code.get("toolkit")
    return Build(package, backend, version, tuple(code.get("archs") or ()) or None)


def lack(backend: str, package: str) -> str | None:
    """What a package needs for a backend and was installed without, in words after its name."""
    if (package, backend) == ("tensorflow", "cuda"):
        from .device_code import has_cudnn

        if packages.fact("has_cudnn", has_cudnn) is False:
            return "was installed without the CUDA libraries that tensorflow[and-cuda] brings"
    return None


def may_know_better(backend: str, state: str) -> bool:
    """Whether a framework could find a device where the scan gave this state."""
    if state == "unknown":
        return any(is_built(backend, package) for package in ASKABLE)
    # Some vendors' torch poses as a CUDA or ROCm build, on hardware that is neither's.
    is_posed_as = state == "absent" and backend in ("cuda", "rocm")
    return is_posed_as and backend in build_of("torch") and _is_a_vendors_torch()


@cached
def torch_add_ons() -> list[str]:
    """The modules that torch loads, as it is imported, to gain a backend."""

    def find() -> list[str]:
        # Only those named for torch, since opening every distribution would take milliseconds.
        lines = packages.entry_points("torch.backends", beside="torch", named="torch")
        return [
            line.partition("=")[2].replace(":", ".").partition(".")[0].strip() for line in lines
        ]

    return packages.fact("torch_add_ons", find) or []


@cached
def _is_a_vendors_torch() -> bool:
    def find() -> str:
        version = _parse_setting(packages.read("torch", "version.py"), "__version__")
        return (version or "").partition("+")[2]

    # "metax3.1" is a vendor's, unlike "cu130" or a commit's hash.
    label = (packages.fact("torch_label", find) or "").lower()
    is_hash = not label.partition(".")[0].strip("0123456789abcdef")
    return not is_hash and not label.startswith(_USUAL_LABELS)


def add_on_modules() -> set[str]:
    """Every module that gives a framework one of the built-in backends."""
    ways = (way for row in CATALOGUE.values() for each in row.packages.values() for way in each)
    return {module for way in ways for module in way}


def toolkit(backend: str, package: str) -> str | None:
    """The version of the backend's toolkit that a package was built with, if its files say."""
    return build_of(package).get(backend) if package in PACKAGES else None


def is_installed(package: str) -> bool:
    """Whether one of PACKAGES is installed, even if it was built for no backend."""
    return packages.is_installed(module_of(package))


def module_of(package: str) -> str:
    """The name by which one of PACKAGES is imported."""
    return package.removesuffix("-python")


def possible_backends(package: str) -> tuple[str, ...]:
    """The built-in backends that one of PACKAGES can be built for."""
    own = _READERS[package][1]
    return tuple(name for name, row in CATALOGUE.items() if name in own or package in row.packages)


@cached
def build_of(package: str) -> Toolkits:
    """The backends that a package's own files show, each with its toolkit version or None."""
    return files.machine().recall("builds", package, _READERS[package][0])


def _code(package: str) -> "dict[str, dict[str, hints.Any]]":
    """The "toolkit" and "archs" of a package's device code, by backend."""
    return _code_for(package, *(name for name, row in tuple(ADDED.items()) if row.sections))


@cached
def _code_for(package: str, *third_parties: str) -> "dict[str, dict[str, hints.Any]]":
    return packages.fact(f"code:{package}", lambda: _read_code(package)) or {}


def _read_code(package: str) -> "dict[str, dict[str, hints.Any]]":
    if not package.isidentifier() or (package in PACKAGES and package not in _PRECOMPILED):
        return {}
    if package == "torch":
        return _torch_code() if build_of("torch").keys() & {"cuda", "rocm"} else {}
    from . import device_code

    return device_code.code_in(device_code.libraries_of(package))


def _torch_code() -> "dict[str, dict[str, hints.Any]]":
    """The targets of torch as a whole. A few of its kernels have more, and its library is huge."""
    if archs := _parse_gencode(packages.read("torch", "include/ATen/cuda/CUDAConfig.h")):
        return {"cuda": {"toolkit": None, "archs": archs}}
    paths = (f"{top}/lib/{name}" for top in packages.folders("torch") for name in _TORCH_LIBRARIES)
    if not (found := list(filter(files.exists_real, paths))):
        return {}
    from . import device_code

    return device_code.code_in(found, most_units=16)


def _parse_gencode(header: str) -> list[str]:
    # #define NVCC_FLAGS_EXTRA "-gencode;arch=compute_75,code=sm_75;-gencode;arch=..."
    flags = header.partition("NVCC_FLAGS_EXTRA")[2].partition("\n")[0]
    targets = (flag.partition("code=")[2] for flag in flags.replace(" ", ";").split(";"))
    archs = (arch.strip('[]"\\\r') for each in targets for arch in each.split(","))
    return list(dict.fromkeys(arch for arch in archs if arch.startswith(("sm_", "compute_"))))


def _parse_setting(source: str, name: str) -> str | None:
    """A top-level constant's value without quotes; None if it is missing or says no."""
    # cuda: Optional[str] = '13.0'
    # cuda_version     = 'False'
    for line in source.split("\n"):
        if line.startswith(name):
            target, _, value = line.partition("=")
            if target.partition(":")[0].strip() == name:
                value = value.partition("#")[0].strip().strip("'\"")
                return None if value in _NO else value
    return None


def _settings(source: str, **names: str) -> Toolkits:
    values = {backend: _parse_setting(source, name) for backend, name in names.items()}
    return {backend: value for backend, value in values.items() if value}


def _by_prefix(entries: list[str], **prefixes: str | tuple[str, ...]) -> Toolkits:
    return {
        backend: None
        for backend, prefix in prefixes.items()
        if any(entry.startswith(prefix) for entry in entries)
    }


def _number_after(prefix: str, entries: list[str]) -> str | None:
    """The greatest version that follows `prefix`: 12 in "cupy_cuda12x"."""
    rests = (entry[len(prefix) :] for entry in entries if entry.startswith(prefix))
    return max((rest[:2] for rest in rests if rest[:2].isdigit()), default=None)


def _versioned(build: Toolkits, version: str | None) -> Toolkits:
    return {**build, "cuda": version} if "cuda" in build else build


def _on_apple_silicon() -> bool:
    return sys.platform == "darwin" and os.uname().machine == "arm64"


def _torch() -> Toolkits:
    if source := packages.read("torch", "version.py"):
        build = _settings(source, cuda="cuda", rocm="hip", xpu="xpu")
    elif libraries := packages.entries("torch", "lib"):
        libraries = [name.removeprefix("lib") for name in libraries]
        build = _by_prefix(libraries, cuda="torch_cuda.", rocm="torch_hip.", xpu="torch_xpu.")
    else:
        return {}
    if _on_apple_silicon():  # version.py has no field for it, and every such wheel has it
        build["mps"] = _oldest_macos(_parse_setting(source, "__version__") or "")
    return build


def _oldest_macos(torch_version: str) -> str | None:
    """What a torch needs for MPS, where that is known. pip installs it on older systems too."""
    release = [files.number(part) or 0 for part in torch_version.split(".")[:2]]
    return "14.0" if release >= [2, 9] else "13.0" if release == [2, 8] else None


def _jax() -> Toolkits:
    if not packages.is_installed("jax"):
        return {}
    plugins = packages.entries("jax_plugins")
    build = _by_prefix(
        plugins,
        cuda="xla_cuda",
        rocm="xla_rocm",
        xpu=("xla_oneapi", "intel_"),
        mps=("metal", "mps"),
    )
    return _versioned(build, _number_after("xla_cuda", plugins))


def _tensorflow() -> Toolkits:
    # OrderedDict([('cuda_version', '12.5.1'), ('is_cuda_build', True), ...]), or a dict of the same
    source = packages.read("tensorflow", "python/platform/build_info.py")
    for mark in "'\"()[]{},:":
        source = source.replace(mark, " ")
    words = source.split()
    after = dict(zip(words, words[1:], strict=False))  # noqa: RUF007 (itertools is one more import)
    build: Toolkits = {
        name: None for name in ("cuda", "rocm") if after.get(f"is_{name}_build") == "True"
    }
    if words and _on_apple_silicon():
        build |= _by_prefix(packages.distributions_beside("tensorflow"), mps="tensorflow_metal-")
    version = after.get("cuda_version", "")
    return _versioned(build, version if "." in version else None)  # Windows writes "64_112"


def _cupy() -> Toolkits:
    if not packages.is_installed("cupy"):
        return {}
    installed = packages.distributions_beside("cupy")
    if build := _by_prefix(installed, rocm=("cupy_rocm", "amd_cupy")):
        return build
    # A conda or source build has no suffix. conda's has this file: {"cuda": "13.x", ...}
    stated = packages.read("cupy", ".data/_wheel.json").replace(" ", "").split('"cuda"')[1:]
    if version := _number_after("cupy_cuda", installed) or _number_after(':"', stated):
        return {"cuda": version}
    from . import device_code

    paths = (path for path in device_code.libraries_of("cupy_backends") if "api/runtime." in path)
    linked = (each.toolkits for each in device_code.read_all(paths, most_units=0).values())
    return {name: major for each in linked for name, major in each.items()} or {"cuda": None}


def _onnxruntime() -> Toolkits:
    prefix = "onnxruntime_providers_"
    providers = [name.partition(prefix)[2] for name in packages.entries("onnxruntime", "capi")]
    build = _by_prefix(providers, cuda=("cuda", "tensorrt"), rocm=("rocm", "migraphx"), npu="cann")
    source = packages.read("onnxruntime", "capi/build_and_package_info.py")
    version = _parse_setting(source, "cuda_version")
    if _parse_setting(source, "package_name") == "onnxruntime" and not version:
        return {}  # The CPU wheel went over another, whose providers it left and cannot load.
    return _versioned(build, version)


def _paddle() -> Toolkits:
    # Its xpu_* settings are for Kunlun, not Intel.
    source = packages.read("paddle", "version/__init__.py")
    return _settings(source, cuda="cuda_version", rocm="hip_version")


def _mlx() -> Toolkits:
    installed = packages.distributions_beside("mlx")
    build = _by_prefix(installed, cuda="mlx_cuda", mps="mlx_metal")
    build |= _by_prefix(packages.entries("mlx", "lib"), mps="mlx.metallib")
    return _versioned(build, _number_after("mlx_cuda_", installed))


def _cuda_python() -> Toolkits:
    # No version: the driver API works on a driver of any age. Before 12.6 it was cuda/cuda.*.so.
    return _by_prefix(packages.entries("cuda"), cuda=("bindings", "cuda.cp"))


def _pyopencl() -> Toolkits:
    return {"opencl": None} if packages.is_installed("pyopencl") else {}


# Each package's reader, and the backends that it can find.
_READERS = {
    "torch": (_torch, ("cuda", "rocm", "xpu", "mps")),
    "jax": (_jax, ("cuda", "rocm", "xpu", "mps")),
    "tensorflow": (_tensorflow, ("cuda", "rocm", "mps")),
    "cupy": (_cupy, ("cuda", "rocm")),
    "onnxruntime": (_onnxruntime, ("cuda", "rocm", "npu")),
    "paddle": (_paddle, ("cuda", "rocm")),
    "mlx": (_mlx, ("cuda", "mps")),
    "cuda-python": (_cuda_python, ("cuda",)),
    "pyopencl": (_pyopencl, ("opencl",)),
}
PACKAGES = tuple(_READERS)
BINDINGS = ("cuda-python", "pyopencl")  # The other packages are frameworks.
ASKABLE = ("torch", "mlx")  # in a child, by `framework`
PARTS_OF_FRAMEWORKS = ("jaxlib", "jax_plugins", "cupyx", "cupy_backends", "nvidia")
