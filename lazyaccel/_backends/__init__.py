"""The class that every backend, built in or third party, is written against."""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping

    from .._host.process import Process
    from .._records import Device, Inventory, Sign
    from ._finding import Finding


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
    packages: "Mapping[str, str]" = {}
    #: The variables that `select` reads. Answers are recomputed when one changes.
    masks: tuple[str, ...] = ()
    #: The variables that `scan` reads. It runs again when one changes.
    settings: tuple[str, ...] = ()

    # Chosen only with a device that is not a CPU, and never over another backend's mask.
    _last_resort = False
    # Its devices can be counted only once its framework has started it, so no scan is cached.
    _changes_on_start = False
    # The module that can catch the very call that starts the runtime.
    _trap: str | None = None
    # What doctor advises for "no-driver", "container", "permission" and "not-built".
    _remedies: "Mapping[str, str]" = {}

    def scan(self, details: bool) -> "Inventory":
        """Find the devices that this process may use, ignoring masks. The result is cached.

        With `details`, also fill in the fields that are slow to learn.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define scan()")

    def select(self, inventory: "Inventory") -> "Inventory":
        """Apply the masks, as they stand now, to a scan that found devices."""
        return inventory.showing(range(len(inventory.devices)))

    def restrict(self, devices: "tuple[Device, ...]") -> dict[str, str]:
        """The variables that leave only these visible devices; none if there is no mask."""
        return {}

    def signs(self, process: "Process") -> "Sign | None":
        """What shows that the runtime has started in `process`. It runs before every fork."""
        return None

    def start(self) -> None:
        """Start the runtime in this process. Raise InitError if it was called and refused."""
        from .._errors import LazyAccelError

        raise LazyAccelError(
            f"lazyaccel cannot start {self.name}: only its framework can. Use the device through "
            "the framework first; init() will then run the queued callbacks."
        )

    def _is_plainly_usable(self, toolkit: str | None) -> bool:
        """A shortcut for current(): True only if a scan would find a device, with no objection."""
        return False

    def _objection(self, inventory: "Inventory", toolkit: str | None) -> str | None:
        """Why a package built with this toolkit version cannot run on the driver that was found."""
        return None

    def _diagnose(
        self, inventory: "Inventory", toolkits: "Mapping[str, str | None]"
    ) -> "Iterable[Finding]":
        """What doctor cannot tell from the state and reason of this unmasked scan.

        `toolkits` has each framework built for it, with its toolkit version where that is known.
        """
        return ()

    def _is_integrated(self) -> bool:
        """Whether all its hardware here, usable or not, is part of the processor."""
        return False

    def _runtime_devices(self) -> list[dict[str, str | None]] | None:
        """Start the runtime and list its devices in its own order; None if only a framework can.

        Each has "name", "uuid" and "pci_address". It runs only in a disposable child. It raises
        InitError if the runtime was called and refused, and anything else if it is not there.
        """
        return None

    def _use_runtime(self) -> bool:
        """Start the runtime and use it, in a disposable child. It raises as `_runtime_devices`.

        True means a use that must break after a bad fork, which listing devices may survive.
        """
        self._runtime_devices()
        return False
