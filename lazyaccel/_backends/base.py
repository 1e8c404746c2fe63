"""The class that every backend is written against."""

from _collections_abc import Mapping, Sequence

from .._host.guest import from_above, hints, load  # noqa: F401 (`Process` names it)
from .._records import Build, Device, Inventory, Sign

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .._host.process import Process
else:  # Only resolving an annotation imports it.
    Process = "load('_host.process').Process"

#: For `Device.dtypes`. Most vendors' chips gained them in this order.
DTYPES = ("float16", "bfloat16", "float8")


class Backend:
    """One kind of accelerator. Only `name` and `scan` are required.

    No method but `start` may start the runtime, open a device node or print.
    """

    name: str
    #: torch's name for the device, where it is not `name`.
    device_type: str | None = None
    #: The `torch.distributed` backend that suits it.
    dist_backend: str = "gloo"
    #: Packages built for it, each with the module that proves so: `{"torch": "torch_acme"}`.
    packages: Mapping[str, str] = {}
    #: Given libraries or modules, `signs` is called only once a library whose name begins so is
    #: loaded, one of these modules is imported, or this variable gives the library another name.
    libraries: tuple[str, ...] = ()
    modules: tuple[str, ...] = ()
    renamed_by: str = ""
    #: How the names of a library's sections begin that hold device code for it, each with its
    #: format: "fatbin" (NVIDIA's), "bundle" (Clang's), or None if it cannot be read.
    sections: Mapping[str, str | None] = {}
    #: The library that such code links, whose version is the toolkit's.
    runtime: str = ""
    #: The variables that `select` reads. Answers are recomputed when one changes.
    masks: tuple[str, ...] = ()
    #: The variables that `scan` reads. It runs again when one changes.
    settings: tuple[str, ...] = ()
    #: Whether it is chosen only with a device that is not a CPU, and never over another's mask.
    last_resort: bool = False

    def scan(self, details: bool) -> Inventory:
        """Find the devices that this process may use, ignoring masks. The result is cached.

        With `details`, also fill in the fields that are slow to learn.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define scan()")

    def select(self, inventory: Inventory) -> Inventory:
        """Apply the masks, as they stand now, to a scan that found devices."""
        return inventory.showing(range(len(inventory.devices)))

    def restrict(self, devices: tuple[Device, ...]) -> dict[str, str]:
        """The variables that leave only these visible devices; none if there is no mask."""
        return {}

    def free_memory(self, inventory: Inventory) -> tuple[int | None, ...]:
        """The free bytes of each visible device of a detailed scan, by index, as of now."""
        return (None,) * len(inventory.visible)

    def signs(self, process: "Process") -> Sign | None:
        """What shows that the runtime has started in `process`. It runs before every fork."""
        return None

    def start(self) -> None:
        """Start the runtime in this process. Raise InitError if it was called and refused."""
        from .._errors import LazyAccelError

        raise LazyAccelError(
            f"lazyaccel cannot start {self.name}: only its framework can. Use the device through "
            "the framework first; init() will then run the queued callbacks."
        )

    def objection(self, inventory: Inventory, build: Build) -> str | None:
        """Why a build can run on none of the visible devices, in words that follow its name.

        A build whose `archs` are `()` needs no code, and asks only whether its runtime can start.
        """
        return None

    def tools(self) -> "hints.Any":
        """Its `BackendTools`, for doctor, verify, simulate and check-import. No query calls it."""
        return from_above["tools"](self.name)


class Cpu(Backend):
    """The processor, so that `device_type()`'s "cpu" can be asked about. It is never chosen."""

    name = "cpu"

    def scan(self, details: bool) -> Inventory:
        return Inventory("available", "", (Device("cpu", kind="cpu"),))  # torch counts one too.


def lacks_code(build: Build, devices: Sequence[Device], why: str = "") -> str:
    """The objection to a build that runs on none of these devices."""
    names = (f"{each.arch} ({each.name})" if each.name else str(each.arch) for each in devices)
    why = why or f"for {', '.join(build.archs or ())}"
    return f"has no code for {' or '.join(dict.fromkeys(names))}: it was built {why}"
