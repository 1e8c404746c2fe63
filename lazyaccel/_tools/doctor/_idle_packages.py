"""Notes on packages that load, and still cannot use the GPU."""

import os
import re
import shutil
import sys
import sysconfig
from collections.abc import Iterator, Sequence

from ..._backends import builds, registry
from ..._host import files
from ..environment import indexes, installers
from ..environment.distributions import Distribution, installed
from ..vendors import Finding

# Their CPU builds say so in neither the name nor the version.
_UNMARKED = (
    *("torchvision", "torch-cluster", "torch-scatter", "torch-sparse"),
    *("detectron2", "mmcv", "pytorch3d"),
)
# llama.cpp and its kin are compiled for the CPU unless CMake is told otherwise.
_GGML = re.compile(r"(lib)?(ggml|llama)[.-]")
_GGML_FOR_A_GPU = re.compile(r"ggml-(cuda|hip|kompute|metal|opencl|sycl|vulkan)")
_TRITONS = ("triton", "triton-rocm", "pytorch-triton", "pytorch-triton-rocm")
_GGML_OPTIONS = {"cuda": "GGML_CUDA", "rocm": "GGML_HIP"}


def findings(with_device_code: Sequence[str]) -> Iterator[Finding]:
    """`with_device_code` are the packages whose builds have been examined already."""
    backend = next((name for name in _GGML_OPTIONS if registry.inventory(name).visible), None)
    if backend is None:
        return
    for each in installed().values():
        advice = _how_to_get_gpu_build(each, backend)
        if advice and not any(map(each.provides, with_device_code)):
            problem = f"{each} was built for the CPU alone, so it cannot use {backend}."
            yield Finding(None, "not-built", problem, advice, False, each.name)
    if installed().keys() & _TRITONS and sys.platform == "linux":
        yield from _triton()


def _how_to_get_gpu_build(each: Distribution, backend: str) -> str | None:
    """The cure, if without device code this would be a CPU build of what has GPU builds."""
    libraries = [os.path.basename(path) for path in each.libraries]
    if is_condas := each.name == "llama-cpp-python" and installers.is_condas(each.name):
        libraries += files.names_real(f"{sys.prefix}/lib")  # They are another package's.
    if any(map(_GGML.match, libraries)) and not any(map(_GGML_FOR_A_GPU.search, libraries)):
        if is_condas:
            return f"Install a build of llama.cpp for {backend} from conda-forge."
        setting = f"CMAKE_ARGS=-D{_GGML_OPTIONS[backend]}=on"
        again = installers.install(each.name, instead_of=[each.name], compiles=True)
        return f"Install the toolkit's compiler, and keep {setting} exported. {again}"
    is_marked = each.name.endswith("-cpu") or each.version.endswith("cpu")
    # torchaudio's CPU build takes tensors on a GPU too, and some indexes have no other.
    if not (libraries and (is_marked or each.name in _UNMARKED)) or each.name == "torchaudio":
        return None
    extends_torch = each.name in _UNMARKED or "torch" in each.frameworks()
    if extends_torch and not builds.is_built(backend, "torch"):
        return None  # torch has to be replaced first.
    if each.name == "torchvision":
        return indexes.beside_torch(each.name)
    return f"If it should use the GPU, install or compile its build for {backend}."


def _triton() -> Iterator[Finding]:
    """It compiles a module for Python at its first use of a GPU. Source: triton/runtime/build.py"""
    compilers = os.environ.get("CC", "gcc clang").split()
    if not any(map(shutil.which, compilers)):
        lack, advice = "a C compiler", "Install gcc, or name a compiler in CC."
    elif not os.path.exists(f"{sysconfig.get_path('include', 'posix_prefix')}/Python.h"):
        lack, advice = "Python's headers", "Install python3-dev or python3-devel for this Python."
    else:
        return
    problem = f"triton, and so torch.compile, needs {lack} to use a GPU, and finds none."
    yield Finding(None, "cannot-run", problem, advice, False, "triton")
