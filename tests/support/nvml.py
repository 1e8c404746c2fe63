"""Writes the devices that the stand-in NVML (nvml.c) reports."""

from .machine import H100, gpu_address, gpu_uuid

MEMORY = 80 << 30


def gpu(number, name=H100, *, kind="gpu", minor=None, memory=MEMORY):
    minor = number if minor is None else minor
    return f"{kind}|{gpu_uuid(number)}|{name}|0000{gpu_address(number).upper()}|{minor}|{memory}"


def instance(uuid, gpu_instance, compute_instance=0, memory=10 << 30):
    return f"instance|{uuid}|{H100} MIG 1g.10gb|-|-1|{memory}|{gpu_instance}|{compute_instance}"


def reporting(*devices):
    return {"STAND_IN_NVML_DEVICES": "\n".join(devices)}
