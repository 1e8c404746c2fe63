"""Really uses OpenCL, for `lazyaccel verify`. It runs only in a disposable child."""

from __future__ import annotations

import os

from ..._errors import InitError
from ..._host import files
from . import _icd, _runtime


def start_and_list() -> list[dict[str, str | None]]:
    os.environ.update(_icd.confined_to(files.root()))
    _runtime.start()
    listed = _runtime.list_devices()["devices"]
    return [{"name": device["name"], "uuid": None, "pci_address": None} for device in listed]


def copy_on_each_device() -> None:
    """Wait for queued work. A poisoned child can still list devices; it is here that it hangs."""
    start_and_list()
    import pyopencl as cl

    devices = []
    for platform in cl.get_platforms():
        try:
            devices += platform.get_devices()
        except cl.Error:  # It offers none, so the listing has none of its either.
            continue
    sent = bytes(range(256))
    for device in devices:
        received = bytearray(len(sent))
        try:
            context = cl.Context([device])
            queue = cl.CommandQueue(context)
            buffer = cl.Buffer(context, cl.mem_flags.READ_WRITE, len(sent))
            cl.enqueue_copy(queue, buffer, sent)
            cl.enqueue_copy(queue, received, buffer)
            queue.finish()
        except cl.Error as error:
            raise InitError(str(error)) from error
        if received != sent:
            raise InitError(f"{device.name} gave back other bytes than it was sent")
