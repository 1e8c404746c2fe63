"""What the tools know of Intel's GPUs."""

from .._model import Model
from .._tools import NOT_LISTED, TEXT, BackendTools, listing_of
from . import _advice, _asked, _runtime, _scan

_GPU = {"name": TEXT, "pci_address": TEXT, "model": int, "is_discrete": bool}


def _model(model: Model, count: int) -> None:
    for address in model.cards(count, 0x8086, 0xE20B, model.GPU, "xe"):
        model.render_node(address)


TOOLS = BackendTools(
    remedies=_advice.REMEDIES,
    diagnose=_advice.diagnose,
    explain=_advice.explain,
    suggest_build=_advice.suggest_build,
    is_integrated=_scan.has_only_integrated,
    list_devices=_runtime.list_devices,
    use_runtime=_runtime.allocate,
    model=_model,
    inert_settings=(_scan.HIERARCHY, _scan.ORDER),
    shapes={_asked.ANSWER: listing_of(_GPU), _advice.LIBRARIES: [str]},
    unasked={"answers": {_asked.ANSWER: NOT_LISTED, _advice.LIBRARIES: {"value": []}}},
)
