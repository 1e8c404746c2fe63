"""How the files of each package but torch show its backends, and their toolkits' versions."""

from .._host import packages

Toolkits = dict[str, str | None]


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
    if words and packages.is_apple_silicon():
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
    version = packages.parse_setting(source, "cuda_version")
    if packages.parse_setting(source, "package_name") == "onnxruntime" and not version:
        return {}  # The CPU wheel went over another, whose providers it left and cannot load.
    return _versioned(build, version)


def _paddle() -> Toolkits:
    # Its xpu_* settings are for Kunlun, not Intel.
    source = packages.read("paddle", "version/__init__.py")
    names = {"cuda": "cuda_version", "rocm": "hip_version"}
    versions = {backend: packages.parse_setting(source, name) for backend, name in names.items()}
    return {backend: version for backend, version in versions.items() if version}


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


READERS = {
    "jax": _jax,
    "tensorflow": _tensorflow,
    "cupy": _cupy,
    "onnxruntime": _onnxruntime,
    "paddle": _paddle,
    "mlx": _mlx,
    "cuda-python": _cuda_python,
    "pyopencl": _pyopencl,
}
