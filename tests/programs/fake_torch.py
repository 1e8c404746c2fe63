"""Stands in for a torch on hardware that no test has. FAKE_TORCH is "TYPE COUNT [ERROR]"."""

import os
import sys
from types import SimpleNamespace as Namespace

kind, count, *error = os.environ["FAKE_TORCH"].split(" ", 2)
with open(os.environ["STAND_IN_LOG"], "a") as log:
    log.write("torch\n")
if (mask := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
    count = len(mask.split(",")) if mask else 0
if "FAKE_TORCH_ASKS" in os.environ:
    import lazyaccel

    lazyaccel.current(package="torch")

devices = Namespace(
    is_available=lambda: int(count) > 0,
    device_count=lambda: int(count),
    get_device_name=lambda index: f"Model {index}",
)
setattr(sys.modules[__name__], kind, devices)
backends = Namespace(mps=devices)
_C = Namespace(_get_privateuse1_backend_name=lambda: kind)
distributed = Namespace(Backend=Namespace(default_device_backend_map={"gcu": "eccl"}))


def ones(size, device):
    if error:
        raise RuntimeError(error[0])
    return Namespace(add=lambda number: Namespace(cpu=lambda: None))
