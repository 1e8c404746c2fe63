"""What torch is asked to do. It runs only in a disposable child, and is all that imports torch."""

import json
from importlib import import_module
from typing import Any

from ..._child.channel import Channel

# The module that teaches torch a device type, where it is not `torch_TYPE`.
_BRIDGES = {"hpu": "habana_frameworks.torch.core", "neuron": "torch_neuronx"}


def serve(channel: Channel, argument: str) -> None:
    """Count the devices of a type, or compute on the one with the given index."""
    device_type, bridge, index = json.loads(argument)
    answer: dict[str, Any]
    try:
        torch = import_module("torch")
        if not hasattr(torch, device_type):
            import_module(bridge or _BRIDGES.get(device_type, f"torch_{device_type}"))
        if index is None:
            answer = {"kind": "worked", "value": _count(torch, device_type)}
        else:
            _compute(torch, f"{device_type}:{index}")
            answer = {"kind": "worked"}
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        answer = {"kind": "refused", "text": f"{type(error).__name__}: {first_line}"}
    channel.send(json.dumps(answer).encode())


def _count(torch: Any, device_type: str) -> int:
    if device_type == "xla":
        runtime = import_module("torch_xla.runtime")
        # Without an accelerator it offers the CPU under the same name.
        return 0 if runtime.device_type() == "CPU" else runtime.addressable_runtime_device_count()
    module = getattr(torch, device_type)
    if hasattr(module, "init"):  # Before it, a count may come from a management library.
        module.init()
    return int(module.device_count() if hasattr(module, "device_count") else module.is_available())


def _compute(torch: Any, device: str) -> None:
    # One of torch's own kernels, and one of the vendor's BLAS library, which has its own targets.
    square = torch.tensor([[1.0, 2.0], [3.0, 4.0]]).to(device)
    result, expected = (square @ square + 1).cpu().tolist(), [[8, 11], [16, 23]]
    if result != expected:
        raise ArithmeticError(f"the result is {result}, and should be {expected}")
