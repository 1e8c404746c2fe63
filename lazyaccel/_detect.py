"""The public questions: which backend a package can use, and what devices it has."""

import os
import time
from _collections_abc import Iterable, Iterator

from ._backends import builds as _builds, registry
from ._backends.catalogue import CATALOGUE
from ._host import files, packages
from ._host.cache import cached_until_variables_change, clear_cache, forget_answers, watch_variables
from ._host.guest import hints, swallow
from ._records import Build, Device, Inventory, Probe

OVERRIDE_VARIABLE = "LAZYACCEL_BACKEND"
watch_variables([OVERRIDE_VARIABLE])

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Literal, overload


def constant(function: "hints.Function") -> "hints.Function":
    """Have torch.compile call it while tracing and keep the result, as it does for torch's own."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


if TYPE_CHECKING:

    @overload
    def current(
        *,
        package: str | None = ...,
        among: Iterable[str] | None = ...,
        check_available: bool = ...,
        required: Literal[True],
    ) -> str: ...
    @overload
    def current(
        *,
        package: str | None = ...,
        among: Iterable[str] | None = ...,
        check_available: bool = ...,
        required: bool = ...,
    ) -> str | None: ...


@constant
def current(
    *,
    package: str | None = None,
    among: Iterable[str] | None = None,
    check_available: bool = True,
    required: bool = False,
) -> str | None:
    """Return the first backend that is both built and available, or None.

    `package` counts only that package's build. `among` lists the backends to choose from, in your
    order. `check_available=False` decides from the builds alone. LAZYACCEL_BACKEND overrides the
    choice.

    Raises:
        NoAcceleratorError: There is none, and `required` is true.
        ValueError: A package or a backend is unknown.

    Example:
        >>> lazyaccel.current(package="torch")
        'cuda'
    """
    if among is not None:
        if isinstance(among, str):
            raise ValueError(f"among is a list of backends: write among=[{among!r}]")
        among = tuple(among)
    choice = choose(package, among, check_available, True)
    if choice is None and required:
        from ._errors import NoAcceleratorError

        raise NoAcceleratorError(_explain_no_choice(package, among))
    return choice


@constant
def is_built(backend: str, package: str | None = None) -> bool:
    """Return whether `package`, or else any installed framework, was built for `backend`.

    Raises:
        ValueError: The backend or the package is unknown.

    Example:
        >>> lazyaccel.is_built("cuda", "torch")
        True
    """
    registry.check_name(backend)
    return any(_builders(backend, _packages(package)))


def builds(package: str) -> tuple[Build, ...]:
    """Return a Build for each backend that a package was built for. Nothing is imported.

    `package` is the name that you would import, such as "torch" or "flash_attn". One with no
    device code gives `()`.

    Raises:
        ValueError: It is neither installed nor a framework that lazyaccel knows.

    Example:
        >>> lazyaccel.builds("flash_attn")
        (Build(package='flash_attn', backend='cuda', toolkit='12', archs=('sm_80', 'sm_90')),)
    """
    if package not in known_packages() and not _builds.is_extension(package):
        is_name = isinstance(package, str) and package.isidentifier()
        if is_name and (
            packages.is_installed(package)
            or packages.fact(f"namespace:{package}", lambda: bool(packages.folders(package)))
        ):
            return ()
        raise ValueError(f"no package {package!r} is installed: give the name that you import")
    names = (name for name in registry.backends() if is_built(name, package))
    return tuple(_builds.describe(name, package) for name in names)


@constant
def is_available(backend: str) -> bool:
    """Return whether the driver offers this process a device, after permissions and masks.

    "cuda" means NVIDIA's GPUs alone, and "cpu" is always available.

    Raises:
        ValueError: The backend is unknown.

    Example:
        >>> lazyaccel.is_available("rocm")
        False
    """
    # An empty name is checked here, because `_count` takes None for the default backend.
    return _count(backend or registry.check_name(backend), None) > 0


def probe(backend: str) -> Probe:
    """Return a backend's state, such as "available" or "denied", with the reason for it.

    Raises:
        ValueError: The backend is unknown.

    Example:
        >>> found = lazyaccel.probe("cuda")
        >>> found.state, found.reason
        ('available', '2 devices can be used')
    """
    from ._words import counted

    found = registry.inventory(backend)
    reason = found.reason or f"{counted(len(found.visible), 'device')} can be used"
    if (backend, found.state) == ("cuda", "absent") and registry.inventory("rocm").devices:
        reason += '; the AMD GPUs here, which torch also calls "cuda", are the backend "rocm"'
    return Probe(backend, found.state, reason, found.driver_version)


@constant
def device_count(backend: str | None = None, *, package: str | None = None) -> int:
    """Return how many devices this process can see, by default of the backend that it would use.

    With `package`, the count is 0 unless that package can use them. `backend` may then be the
    package's own name for it, so "cuda" counts AMD GPUs for a ROCm torch. As in torch, "cpu" has
    one device.

    Raises:
        ValueError: The backend or the package is unknown.

    Example:
        >>> lazyaccel.device_count(package="torch")
        2
    """
    return _count(backend, package)


@constant
def devices(
    backend: str | None = None,
    *,
    package: str | None = None,
    visible: bool = True,
    details: bool = True,
) -> tuple[Device, ...]:
    """Return the visible devices, in the order of their indices.

    `backend` and `package` are as for `device_count`. `visible=False` returns the masked devices
    too, in the machine's order. `details=False` leaves None in the fields that take a child process
    to learn, which include `index` when NVIDIA GPUs are of mixed models.

    Raises:
        ValueError: The backend or the package is unknown.

    Example:
        >>> [(gpu.index, gpu.arch) for gpu in lazyaccel.devices(package="torch")]
        [(0, 'sm_90'), (1, 'sm_90')]
    """
    from ._host.pci import placed

    name = _backend_in_question(backend, package, masked=visible)
    if name is None:
        return ()
    found = registry.inventory(name, details=details)
    listed = found.listed if visible else found.unordered or found.devices
    try:
        return tuple(map(placed, listed))
    except OSError as error:  # Descriptors have run out, which must not lose the devices.
        swallow(error, strict=True)
        return listed


def free_memory(backend: str | None = None) -> tuple[int | None, ...]:
    """Return the free bytes of each of `devices(backend)`, with None where that is not known.

    It is read anew at each call. On CUDA, that starts a child process which asks NVML.

    Raises:
        ValueError: The backend is unknown.

    Example:
        >>> [free // 2**30 for free in lazyaccel.free_memory("cuda")]
        [79, 79]
    """
    began = time.monotonic()
    name = _backend_in_question(backend, None)
    if name is None or not (found := registry.inventory(name, details=True)).visible:
        return ()
    if found.asked_at is not None and found.asked_at < began:
        found = found.replace(asked_at=None)
    try:
        return registry.get(name).free_memory(found)
    except OSError as error:
        swallow(error, strict=True)
        return (None,) * len(found.visible)


@constant
def device_type(backend: str | None = None) -> str:
    """Return torch's name for a backend, by default for the one that torch would use, or "cpu".

    The name is "cuda" on ROCm too, so pass it back to lazyaccel only with `package="torch"`.

    Raises:
        ValueError: The backend is unknown.

    Example:
        >>> lazyaccel.device_type()  # as in model.to(lazyaccel.device_type())
        'cuda'
    """
    name = current(package="torch") if backend is None else backend
    return registry.CPU if name is None else registry.get(name).device_type or name


@constant
def dist_backend(backend: str | None = None) -> str:
    """Return the name of the `torch.distributed` backend that suits a backend's devices.

    By default it is for the backend that torch would use, and is "gloo" if there is none.

    Raises:
        ValueError: The backend is unknown.

    Example:
        >>> lazyaccel.dist_backend()
        'nccl'
    """
    name = current(package="torch") if backend is None else backend
    suited = "gloo" if name is None else registry.get(name).dist_backend
    # torch for Windows has no other.
    return "gloo" if name in CATALOGUE and files.platform() == "win32" else suited


def refresh() -> None:
    """Forget the cached hardware, builds and deferred answers.

    A changed mask is noticed without this.

    Example:
        >>> lazyaccel.refresh()  # after nvidia-smi has changed the MIG layout
    """
    clear_cache()


@cached_until_variables_change
def _count(backend: str | None, package: str | None) -> int:
    name = _backend_in_question(backend, package)
    return 0 if name is None else len(registry.inventory(name).visible)


def _backend_in_question(
    backend: str | None, package: str | None, *, masked: bool = True
) -> str | None:
    """The backend that a question is about, or None if it has no devices to tell of."""
    if package is None:
        return default_backend(masked=masked) if backend is None else backend
    choice = choose(package, None, True, masked)
    if backend == registry.CPU:
        return backend
    if backend is None or (choice is not None and backend == device_type(choice)):
        return choice
    return choose(package, (backend,), True, masked)


def default_backend(*, masked: bool = True) -> str | None:
    """The backend to use when none is named. A launcher often has no framework installed."""
    choice = choose(None, None, True, masked)
    if choice is not None or os.environ.get(OVERRIDE_VARIABLE):
        return choice
    return first_accelerator(masked=masked)


def first_accelerator(*, masked: bool = True) -> str | None:
    """The first available backend that is no last resort, whatever is installed."""
    for name in registry.backends():
        if registry.get(name).last_resort:
            continue
        if registry.inventory(name, masked=masked).state == "available":
            return name
    return None


# Choosing a backend


def built_by(name: str) -> tuple[str, ...]:
    """The installed packages that were built for a backend."""
    return tuple(_builders(name, known_packages()))


def known_packages() -> tuple[str, ...]:
    """Every package whose build can be read."""
    extra = [each for name in registry.third_parties() for each in registry.get(name).packages]
    return tuple(dict.fromkeys((*_builds.PACKAGES, *extra))) if extra else _builds.PACKAGES


def objection_to(package: str, name: str, found: Inventory) -> str | None:
    """Why a package that was built for a backend cannot run on it, in words after its name."""
    if package in found.refused_by:
        return "was asked in a child, and could not use it"
    build = _builds.describe(name, package)
    return registry.get(name).objection(found, build) or _builds.lack(name, package)


@cached_until_variables_change
def choose(
    package: str | None, among: tuple[str, ...] | None, check_available: bool, masked: bool
) -> str | None:
    search = _Search(package, among, masked)
    if forced := os.environ.get(OVERRIDE_VARIABLE):
        if forced == registry.CPU:
            return None
        registry.check_name(forced, f"{OVERRIDE_VARIABLE} (cpu is allowed too)")
        return forced if among is None or forced in among else None
    for name in filter(search.is_candidate, search.names):
        if not check_available or not search.obstacle(name):
            return name
    if check_available and among is None and package in (None, "torch"):
        return next((name for name in registry.learn() if not search.obstacle(name)), None)
    return None


class _Search:
    """One search for a backend: the names to try, and the packages whose builds count."""

    def __init__(self, package: str | None, among: tuple[str, ...] | None, masked: bool) -> None:
        # Callers who list their own backends and name no package vouch for the build themselves.
        self.packages = () if among is not None and package is None else _packages(package)
        self.names = (
            registry.backends() if among is None else tuple(map(registry.check_name, among))
        )
        self.masked = masked

    def is_candidate(self, name: str) -> bool:
        return not self.packages or any(_builders(name, self.packages))

    def obstacle(self, name: str) -> str | None:
        """Why a candidate is not chosen, or None."""
        is_last_resort = registry.get(name).last_resort
        if is_last_resort and self.masked:
            for other in self.names:
                is_rival = other != name and self.is_candidate(other)
                if is_rival and registry.inventory(other).state == "masked":
                    return f"not used while {other} is masked"
        found = registry.inventory(name, masked=self.masked)
        if found.state != "available":
            return f"{found.state}: {found.reason}"
        if is_last_resort and all(device.kind == "cpu" for device in found.devices):
            return "its only devices are CPUs"
        try:
            return self._objection(name, found)
        except OSError as error:  # Descriptors have run out, say.
            swallow(error, strict=True)
            forget_answers()
            return f"unknown: the machine could not be read: {error}"

    def _objection(self, name: str, found: Inventory) -> str | None:
        """Why none of the packages that were built for a backend can run on it, or None."""
        if not self.packages:  # The caller vouches for the code, but not for the driver.
            problem = registry.get(name).objection(found, Build("", name, archs=()))
            return problem and f"this program {problem}"
        objection = None
        for package in _builders(name, self.packages):
            # A framework's wheel brings a binding along, which must not outvote it.
            if objection and package in _builds.BINDINGS:
                continue
            if not (problem := objection_to(package, name, found)):
                return None
            objection = objection or f"{package} {problem}"
        return objection


def _packages(package: str | None) -> tuple[str, ...]:
    """The package that a caller named, once it is checked, or else every known one."""
    known = known_packages()
    if package is None:
        return known
    if package not in known and not _builds.is_extension(package):
        raise ValueError(
            f"cannot read what {package!r} was built for: name an installed package that has "
            f"device code, or one of {', '.join(known)}; or list its backends yourself with "
            "current(among=[...])"
        )
    return (package,)


def _builders(name: str, among: tuple[str, ...]) -> Iterator[str]:
    """Those of these packages that were built for a backend. Each is read only when reached."""
    for package in among:
        try:
            was_built = _builds.is_built(name, package)
        except OSError as error:
            swallow(error, strict=True)
            forget_answers()
            was_built = False
        if was_built:
            yield package


def _explain_no_choice(package: str | None, among: tuple[str, ...] | None) -> str:
    if forced := os.environ.get(OVERRIDE_VARIABLE):
        return f"no accelerator can be used, because {OVERRIDE_VARIABLE}={forced!r}. Unset it."
    lines = ["no accelerator can be used:"]
    search = _Search(package, among, masked=True)
    for name in search.names:
        if search.is_candidate(name):
            reason = search.obstacle(name)
        else:
            reason = f"{package} was not" if package else "no installed package was"
            reason += " built for it"
            if not registry.get(name).last_resort and registry.inventory(name).devices:
                reason = f"a device is present, but {reason}"
        lines.append(f"  {name}: {reason}")
    return "\n".join([*lines, "Run `lazyaccel doctor` to see what to do."])
