"""What the tools know of Intel's GPUs."""

from .._model import Model
from .._tools import TEXT, BackendTools, asked_runtime
from . import _asked, _runtime, _scan

_GPU = {"name": TEXT, "pci_address": TEXT, "model": int, "is_discrete": bool}


def _model(model: Model, count: int) -> None:
    for address in model.cards(count, 0x8086, 0xE20B, model.GPU, "xe"):
        model.render_node(address)


TOOLS = BackendTools(
    remedies={
        "no-driver": "Install a kernel whose i915 or xe driver knows this GPU, and reboot.",
        "container": "Start the container with `--device /dev/dri`.",
        "permission": "Run `sudo usermod -aG render $USER`, and log in again.",
        "not-built": "Install the Intel GPU build of your framework: for torch, one marked +xpu.",
    },
    is_integrated=_scan.has_only_integrated,
    list_devices=_runtime.list_devices,
    use_runtime=_runtime.allocate,
    model=_model,
    inert_settings=(_scan.HIERARCHY, _scan.ORDER),
    **asked_runtime(_GPU, _asked.ANSWER),
)
