"""What each installed package was built for, read from its files. Nothing is imported.

Each reader returns the backends, with the toolkit version where the files give one.
"""

import os
import sys

from .._backends import CATALOGUE
from .._host import cached, files, packages

Build = dict[str, str | None]

# How packages spell "no". Paddle's is the string 'False'.
_NO = ("", "None", "False", "OFF")


def is_built(backend: str, package: str) -> bool:
    """Whether `package`, one of PACKAGES, is installed and was built for `backend`."""
    add_ons = CATALOGUE[backend].add_ons.get(package, ())
    if (add_ons or package in CATALOGUE[backend].builds) and backend in build_of(package):
        return True
    return bool(add_ons) and all(map(packages.is_installed, add_ons)) and is_installed(package)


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
    """The backends that one of PACKAGES can be built for."""
    return tuple(n for n, row in CATALOGUE.items() if package in (*row.builds, *row.add_ons))


@cached
def build_of(package: str) -> Build:
    """The backends that a package's own files show, each with its toolkit version or None."""
    return files.machine().recall("builds", package, _READERS[package])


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


def _settings(source: str, **names: str) -> Build:
    values = {backend: _parse_setting(source, name) for backend, name in names.items()}
    return {backend: value for backend, value in values.items() if value}


def _by_prefix(entries: list[str], **prefixes: str | tuple[str, ...]) -> Build:
    return {
        backend: None
        for backend, prefix in prefixes.items()
        if any(entry.startswith(prefix) for entry in entries)
    }


def _number_after(prefix: str, entries: list[str]) -> str | None:
    """The greatest version that follows `prefix`: 12 in "cupy_cuda12x"."""
    rests = (entry[len(prefix) :] for entry in entries if entry.startswith(prefix))
    return max((rest[:2] for rest in rests if rest[:2].isdigit()), default=None)


def _versioned(build: Build, version: str | None) -> Build:
    return {**build, "cuda": version} if "cuda" in build else build


def _on_apple_silicon() -> bool:
    return sys.platform == "darwin" and os.uname().machine == "arm64"


def _torch() -> Build:
    if source := packages.read("torch", "version.py"):
        build = _settings(source, cuda="cuda", rocm="hip", xpu="xpu")
    elif libraries := packages.entries("torch", "lib"):
        libraries = [name.removeprefix("lib") for name in libraries]
        build = _by_prefix(libraries, cuda="torch_cuda.", rocm="torch_hip.", xpu="torch_xpu.")
    else:
        return {}
    if _on_apple_silicon():  # version.py has no field for it, and every such wheel has it
        build["mps"] = None
    return build


def _jax() -> Build:
    if not packages.is_installed("jax"):
        return {}
    plugins = packages.entries("jax_plugins")
    build = _by_prefix(
        plugins, cuda="xla_cuda", rocm="xla_rocm", xpu=("xla_oneapi", "intel_"), mps="metal"
    )
    return _versioned(build, _number_after("xla_cuda", plugins))


def _tensorflow() -> Build:
    # OrderedDict([('cuda_version', '12.5.1'), ('is_cuda_build', True), ...]), or a dict of the same
    source = packages.read("tensorflow", "python/platform/build_info.py")
    for mark in "'\"()[]{},:":
        source = source.replace(mark, " ")
    words = source.split()
    after = dict(zip(words, words[1:], strict=False))  # noqa: RUF007 (itertools is one more import)
    build: Build = {
        name: None for name in ("cuda", "rocm") if after.get(f"is_{name}_build") == "True"
    }
    if words and _on_apple_silicon():
        build |= _by_prefix(packages.distributions_beside("tensorflow"), mps="tensorflow_metal-")
    version = after.get("cuda_version", "")
    return _versioned(build, version if "." in version else None)  # Windows writes "64_112"


def _cupy() -> Build:
    if not packages.is_installed("cupy"):
        return {}
    installed = packages.distributions_beside("cupy")
    # A conda or source build has no suffix, and is nearly always for CUDA.
    return _by_prefix(installed, rocm=("cupy_rocm", "amd_cupy")) or {
        "cuda": _number_after("cupy_cuda", installed)
    }


def _onnxruntime() -> Build:
    prefix = "onnxruntime_providers_"
    providers = [name.partition(prefix)[2] for name in packages.entries("onnxruntime", "capi")]
    build = _by_prefix(providers, cuda=("cuda", "tensorrt"), rocm=("rocm", "migraphx"), npu="cann")
    source = packages.read("onnxruntime", "capi/build_and_package_info.py")
    return _versioned(build, _parse_setting(source, "cuda_version"))


def _paddle() -> Build:
    # Its xpu_* settings are for Kunlun, not Intel.
    source = packages.read("paddle", "version/__init__.py")
    return _settings(source, cuda="cuda_version", rocm="hip_version")


def _mlx() -> Build:
    installed = packages.distributions_beside("mlx")
    build = _by_prefix(installed, cuda="mlx_cuda", mps="mlx_metal")
    build |= _by_prefix(packages.entries("mlx", "lib"), mps="mlx.metallib")
    return _versioned(build, _number_after("mlx_cuda_", installed))


def _cuda_python() -> Build:
    # No version: the driver API works on a driver of any age. Before 12.6 it was cuda/cuda.*.so.
    return _by_prefix(packages.entries("cuda"), cuda=("bindings", "cuda.cp"))


def _pyopencl() -> Build:
    return {"opencl": None} if packages.is_installed("pyopencl") else {}


_READERS = {
    "torch": _torch,
    "jax": _jax,
    "tensorflow": _tensorflow,
    "cupy": _cupy,
    "onnxruntime": _onnxruntime,
    "paddle": _paddle,
    "mlx": _mlx,
    "cuda-python": _cuda_python,
    "pyopencl": _pyopencl,
}
PACKAGES = tuple(_READERS)
BINDINGS = ("cuda-python", "pyopencl")  # The other packages are frameworks.
