"""Which build suits these GPUs and this driver, and which are too new for it."""

from collections.abc import Iterator, Sequence

from ...._backends.cuda import (
    OLDEST,
    _libcuda,
    _scan,
    can_run,
    capability_of,
    is_before,
    no_code,
    runs,
)
from ...._backends.cuda._scan import FIRST_BRANCH, major
from ...._host import files
from ...._records import Build, Device, Inventory
from ...environment import indexes, installers
from ...environment.indexes import TORCH_FAMILY, is_arm
from .._contract import Finding
from ._cures import TURING, capabilities

# Given the major version of CUDA: what to install, and the distributions that must go first.
_WHEELS = {
    "jax": ("jax[cuda{0}]", "jax jax-cuda{0}-plugin jax-cuda{0}-pjrt"),
    "cupy": ("cupy-cuda{0}x", "cupy-cuda{0}x cupy"),
    "mlx": ("mlx[cuda{0}]", "mlx mlx-cuda-{0}"),
    "tensorflow": ("tensorflow[and-cuda]", ""),
}
_ON_CONDA_FORGE = (*TORCH_FAMILY, "jax", "cupy", "tensorflow", "onnxruntime")


def too_new(inventory: Inventory, builds: Sequence[Build]) -> list[Finding]:
    # A framework brings its own cuda-python, which is replaced along with it.
    return list(_builds_too_new(inventory, builds)) or list(_bindings_too_new(inventory))


def _builds_too_new(inventory: Inventory, builds: Sequence[Build]) -> Iterator[Finding]:
    gpus = _scan.possibly_visible(inventory)
    for build in builds:
        # No driver would help one that has no code for the GPU.
        if not build.toolkit or no_code(build, gpus):
            continue
        if objection := _libcuda.too_new(inventory, build.toolkit):
            upgrade = _how_to_upgrade(inventory, major(build.toolkit) or 0)
        elif objection := _ptx_too_new(build, gpus):
            upgrade = f"{_how_to_upgrade(inventory, 0)} to one for CUDA {build.toolkit}"
        else:
            continue
        advice, needed = _replacement(inventory, build)
        advice = f"{advice} " if advice and needed <= _driver_cuda(inventory) else ""
        advice += f"To keep this build, {upgrade}."
        is_server = not (_libcuda.is_wsl() or _libcuda.is_jetson() or _scan.consumer_gpu(inventory))
        if is_server and files.platform() == "linux":
            advice += " On a data-centre GPU, NVIDIA's cuda-compat package also serves."
        problem = f"{build.package} {objection}."
        yield Finding("cuda", "build-too-new", problem, advice, package=build.package)


def _bindings_too_new(inventory: Inventory) -> Iterator[Finding]:
    version = installers.version_of("cuda-python")
    if (needed := major(version) or 0) > (runs := _driver_cuda(inventory)) and needed in OLDEST:
        problem = (
            f"cuda-python {version} is for CUDA {needed}, and the driver runs only CUDA {runs}. "
            "Its driver API works, but its runtime API fails with error 35."
        )
        advice = f"{installers.install(f'cuda-python=={runs}.*')} That downgrades it. To keep it, "
        advice += f"{_how_to_upgrade(inventory, needed)}."
        yield Finding("cuda", "build-too-new", problem, advice, is_fault=False)


def _ptx_too_new(build: Build, gpus: Sequence[Device]) -> str | None:
    """A driver runs a later minor version's compiled code, but cannot compile its PTX."""
    driver = _libcuda.find().cuda_version
    compiled = build.replace(archs=tuple(a for a in build.archs or () if a.startswith("sm_")))
    in_need = [gpu for gpu in gpus if can_run(build, gpu) and not can_run(compiled, gpu)]
    if in_need and is_before(driver, build.toolkit):
        return (
            f"has only PTX for {in_need[0].arch}, from CUDA {build.toolkit}, and a driver for CUDA "
            f"{driver} cannot compile that (error 222)"
        )
    return None


def suggest_build(inventory: Inventory, build: Build) -> str:
    """The build that has code for all these GPUs and runs on this driver, and how to get it."""
    advice, cuda = _replacement(inventory, build)
    if cuda > _driver_cuda(inventory):
        return f"{advice} For that, first {_how_to_upgrade(inventory, cuda)}."
    return advice


def _replacement(inventory: Inventory, build: Build) -> tuple[str, int]:
    """How to get the best build, and the major version of CUDA that it needs, or else 0."""
    package, gpus, driver = build.package, capabilities(inventory), _driver_cuda(inventory)
    index = _torch_index(inventory) if package in TORCH_FAMILY else None
    has_index = gpus and index and (major(index.toolkit) or 0) <= driver
    if _libcuda.is_jetson() and not has_index:
        return f"Install a build of {package} for this JetPack. The usual ones lack Jetsons.", 0
    if files.platform() == "win32" and package in ("jax", "tensorflow", "mlx"):
        return f"{package} has no CUDA build for Windows. Run it under WSL2.", 0
    able = [cuda for cuda, oldest in OLDEST.items() if all(oldest <= gpu for gpu in gpus)]
    if package in _WHEELS and package != "cupy":
        able = [cuda for cuda in able if cuda >= 12]
    if not able:
        return "", 0
    cuda = max((each for each in able if each <= driver), default=min(able))
    names = indexes.family(package) if package in TORCH_FAMILY else [package]
    if package in _ON_CONDA_FORGE and installers.is_condas(names[0]):
        return installers.from_conda_forge(names, cuda), cuda
    if index:
        return indexes.from_index(package, index), major(index.toolkit) or 0
    if package in TORCH_FAMILY and is_arm():
        compiling = _how_to_compile(build, gpus)
        return f"None of PyTorch's builds for ARM has code for this GPU. {compiling}", 0
    present = major(build.toolkit)
    if package in _WHEELS:
        wanted, unwanted = _WHEELS[package]
        in_the_way = unwanted.format(present).split() if present not in (None, cuda) else []
        return installers.install(wanted.format(cuda), instead_of=in_the_way), cuda
    if present and present in able and present <= driver:  # The toolkit is not what is wrong.
        return _how_to_compile(build, gpus), 0
    if package == "onnxruntime" and cuda == max(OLDEST):  # PyPI has only the newest toolkit's.
        rivals = ["onnxruntime", "onnxruntime-gpu"]
        return installers.install("onnxruntime-gpu[cuda,cudnn]", instead_of=rivals), cuda
    if package == "onnxruntime":
        return f"Uninstall every onnxruntime, then install onnxruntime-gpu for CUDA {cuda}.", cuda
    if build.archs and not any(can_run(build, gpu) for gpu in inventory.devices):
        return _how_to_compile(build, gpus), 0
    return f"Install a build of {package} for CUDA {cuda}.", cuda


def _torch_index(inventory: Inventory) -> indexes.Index | None:
    """The best index with code for all these GPUs, or else the one that asks least of a driver."""
    gpus, fitting = capabilities(inventory), []
    on_arm = is_arm() or _libcuda.is_jetson()
    for index in indexes.CUDA:
        archs = [f"sm_{n}" for n in (index.on_arm if on_arm else index.on_x86)]
        if archs and all(any(runs(arch, gpu, index.toolkit) for arch in archs) for gpu in gpus):
            fitting.append(index)
    running = [each for each in fitting if (major(each.toolkit) or 0) <= _driver_cuda(inventory)]
    # A driver runs a later minor version too, but cannot compile its PTX.
    newest = (_libcuda.newest_cuda(inventory) or "").removesuffix(".x")
    whole = [each for each in running if not (each.is_retired or is_before(newest, each.toolkit))]
    return next(iter(whole or running or fitting[::-1]), None)


def _how_to_compile(build: Build, gpus: Sequence[tuple[int, int]]) -> str:
    targets = ";".join("{}.{}".format(*gpu) for gpu in gpus)
    compiling = f'compile it for "{targets}" (for a torch extension, in TORCH_CUDA_ARCH_LIST)'
    codes = filter(None, map(capability_of, build.archs or ()))
    if gpus and gpus[0] < min(codes, default=gpus[0]):
        return f"Its kernels may need a newer GPU. If its manual lists this one, {compiling}."
    return f"Look for another release of {build.package}, or {compiling}."


def _how_to_upgrade(inventory: Inventory, cuda: int) -> str:
    if _libcuda.is_jetson():
        return "upgrade JetPack"
    whose = "the host's" if files.in_container() else "the"
    whose = "the Windows" if _libcuda.is_wsl() else whose
    branch = f" to {FIRST_BRANCH[cuda]} or later" if cuda in FIRST_BRANCH else ""
    if branch and min(capabilities(inventory), default=TURING) < TURING:
        branch += " (580 is the last for this GPU)"
    return f"upgrade {whose} driver{branch}"


def _driver_cuda(inventory: Inventory) -> int:
    return major(_libcuda.newest_cuda(inventory)) or max(OLDEST)
