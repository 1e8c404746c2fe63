"""What each installed package was built for, read from its files. Nothing is imported."""

from .._host import files, packages
from .._host.cache import cached
from .._host.guest import hints
from .._records import Build
from .catalogue import ADDED, CATALOGUE

Toolkits = dict[str, str | None]

# The backends that each package's own files can show.
OWN_BACKENDS = {
    **dict.fromkeys(("torch", "jax"), ("cuda", "rocm", "xpu", "mps")),
    "tensorflow": ("cuda", "rocm", "mps"),
    "cupy": ("cuda", "rocm"),
    "onnxruntime": ("cuda", "rocm", "npu"),
    "paddle": ("cuda", "rocm"),
    "mlx": ("cuda", "mps"),
    "cuda-python": ("cuda",),
    "pyopencl": ("opencl",),
}
PACKAGES = tuple(OWN_BACKENDS)
BINDINGS = ("cuda-python", "pyopencl")  # The other packages are frameworks.
ASKABLE = ("torch", "mlx")  # in a child, by `framework`
# The other frameworks compile kernels at run time, so what they ship sets no limit.
_PRECOMPILED = ("torch", "onnxruntime", "paddle")
_USUAL_LABELS = ("cu", "rocm", "git", "nv", "debian", "ubuntu", "computecanada", "with.pypi")
_TORCH_LIBRARIES = ("libtorch_cuda.so", "libtorch_hip.so", "torch_cuda.dll", "torch_hip.dll")


def is_built(backend: str, package: str) -> bool:
    """Whether a package is installed and was built for a backend, whose module is loaded."""
    ways = (CATALOGUE.get(backend) or ADDED[backend]).packages.get(package, ())
    if package not in PACKAGES and not ways:
        return backend in _code(package)
    is_possible = package in PACKAGES and (ways or backend in OWN_BACKENDS[package])
    if is_possible and backend in build_of(package):
        return True
    has_add_on = any(all(map(packages.is_installed, filter(None, way))) for way in ways)
    return has_add_on and (backend not in CATALOGUE or is_installed(package))


def is_extension(package: str) -> bool:
    """Whether a package that is not one of PACKAGES has device code."""
    return isinstance(package, str) and package not in PACKAGES and bool(_code(package))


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
        version = packages.parse_setting(packages.read("torch", "version.py"), "__version__")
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


@cached
def build_of(package: str) -> Toolkits:
    """The backends that a package's own files show, each with its toolkit version or None."""
    if package == "torch":
        return files.machine().recall("builds", package, _torch)
    from ._readers import READERS

    return files.machine().recall("builds", package, READERS[package])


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


def _torch() -> Toolkits:
    names = {"cuda": "cuda", "rocm": "hip", "xpu": "xpu"}
    if source := packages.read("torch", "version.py"):
        versions = {
            backend: packages.parse_setting(source, name) for backend, name in names.items()
        }
        build: Toolkits = {backend: version for backend, version in versions.items() if version}
    elif libraries := packages.entries("torch", "lib"):
        stems = {name.removeprefix("lib").partition(".")[0] for name in libraries}
        build = {backend: None for backend, name in names.items() if f"torch_{name}" in stems}
    else:
        return {}
    if packages.is_apple_silicon():  # version.py has no field for it, and every such wheel has it
        build["mps"] = _oldest_macos(packages.parse_setting(source, "__version__") or "")
    return build


def _oldest_macos(torch_version: str) -> str | None:
    """What a torch needs for MPS, where that is known. pip installs it on older systems too."""
    release = [files.number(part) or 0 for part in torch_version.split(".")[:2]]
    return "14.0" if release >= [2, 9] else "13.0" if release == [2, 8] else None
