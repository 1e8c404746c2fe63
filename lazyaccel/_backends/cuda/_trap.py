"""Catches cuInit: through the real driver's injection hook, or by standing in for the driver."""

import os
from contextlib import suppress

from ..._tools.native import Slot, elf
from .._tools import Trap

_INJECTION = "CUDA_INJECTION64_PATH"
_DEVICE = 'lazyaccel.devices("cuda")[0]'
_AVAILABLE = 'lazyaccel.is_available("cuda")'
_COUNT = 'lazyaccel.device_count("cuda")'


class CudaTrap(Trap):
    advice = {
        "capability": f"{_DEVICE}.capability",
        "bf16supported": f"{_DEVICE}.capability",
        "devicename": f"{_DEVICE}.name",
        "memgetinfo": f"{_DEVICE}.memory",
        "totalmem": f"{_DEVICE}.memory",
        "properties": _DEVICE,
        "drivergetversion": 'lazyaccel.probe("cuda").driver_version',
        # torch's answer depends on its build too, and is True on ROCm.
        "torch.cuda.isavailable": 'lazyaccel.device_type() == "cuda"',
        "isavailable": _AVAILABLE,
        "devicecount": _COUNT,
        "devicegetcount": _COUNT,
    }
    _slot: Slot | None = None

    def arm(self) -> None:
        if self._slot is None:
            hook = elf.address_of(lambda: self._injected())
            self._slot = Slot(_INJECTION, {"InitializeInjection": hook})
        self._slot.take()

    def disarm(self) -> None:
        if self._slot is not None:
            self._slot.release()

    def stand_in(self) -> None:
        from . import _stand_in

        _stand_in.provide(lambda: self.report(certain=True))
        # Native code can still open a real driver by its path.
        os.environ.pop(_INJECTION, None)
        with suppress(OSError):
            self.arm()

    def _injected(self) -> int:
        self.report(certain=True)
        self.disarm()  # The driver calls only once.
        return 1
