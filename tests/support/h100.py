"""A machine with H100s, on which the real torch starts. It needs the CUDA wheel's headers."""

import re
import subprocess
from importlib.util import find_spec
from pathlib import Path

from . import nvml
from .machine import Machine, gpu_uuid

HERE = Path(__file__).parent


def build(folder, count=1):
    """Build its driver, NVML and files in a folder. Returns the variables that select them."""
    nvidia = [Path(each, "cu13/include") for each in find_spec("nvidia").submodule_search_locations]
    headers = [*nvidia, Path(find_spec("triton").origin).with_name("backends") / "nvidia/include"]
    # triton links against many more of the driver's functions than it calls here.
    header = next(path / "cuda.h" for path in nvidia if (path / "cuda.h").exists()).read_text()
    names = sorted(set(re.findall(r"\bcu[A-Z]\w+", header)))
    others = folder / "others.ld"
    others.write_text("".join(f"PROVIDE({name} = other); EXTERN({name})\n" for name in names))
    includes = [f"-I{each}" for each in headers]
    driver = _library(folder / "driver/libcuda.so.1", HERE / "h100.c", others, *includes)
    library = _library(folder / "nvml/libnvidia-ml.so.1", HERE / "nvml.c")
    return {
        "LD_PRELOAD": str(driver),
        "LD_LIBRARY_PATH": f"{driver.parent}:{library.parent}",
        "LAZYACCEL_ROOT": str(Machine(folder / "root").nvidia(count).root),
        "STAND_IN_UUIDS": "".join(gpu_uuid(n)[4:].replace("-", "") for n in range(count)),
        **nvml.reporting(*map(nvml.gpu, range(count))),
        "TRITON_LIBCUDA_PATH": str(driver.parent),
        "TRITON_CACHE_DIR": str(folder / "triton"),
    }


def _library(path, *arguments):
    path.parent.mkdir()
    options = ["-shared", "-fPIC", f"-Wl,-soname,{path.name},-Bsymbolic", "-o", path]
    subprocess.run(["cc", *options, *arguments, "-ldl"], check=True)
    return path
