"""Starts OpenCL through pyopencl: in a disposable child, or for `init()`."""

from typing import Any

from ..._errors import InitError, LazyAccelError

_NO_DEVICE, _NO_PLATFORM = -1, -1001


def start() -> None:
    try:
        import pyopencl
    except ImportError as error:
        raise LazyAccelError(
            f"starting OpenCL needs pyopencl ({error}). Install the extra: lazyaccel[opencl]"
        ) from error
    if not _platforms(pyopencl):
        raise LazyAccelError("OpenCL has no driver to start. Install one, such as pyopencl[pocl].")
    found = list_devices()
    if not found["devices"]:
        reason = "; ".join(found["errors"]) or "its drivers offer none"
        raise InitError(f"OpenCL has no device: {reason}. Run `lazyaccel doctor` to see why.")


def list_devices() -> dict[str, Any]:
    """Every platform's devices. One platform's failure does not hide the others."""
    import pyopencl

    devices, errors = [], []
    for platform in _platforms(pyopencl):
        try:
            devices += platform.get_devices()
        except pyopencl.Error as error:
            if error.code != _NO_DEVICE:
                errors.append(str(error))
    return {
        "devices": [_describe(pyopencl, device) for device in devices],
        "driver_version": _field(pyopencl, devices[0], "driver_version") if devices else None,
        "errors": errors,
    }


def _platforms(cl: Any) -> list[Any]:
    try:
        return list(cl.get_platforms())
    except cl.Error as error:
        if error.code == _NO_PLATFORM:
            return []
        raise InitError(f"OpenCL cannot list its platforms: {error}") from error


def _describe(cl: Any, device: Any) -> dict[str, Any]:
    bits = _field(cl, device, "type") or 0
    is_cpu, is_gpu = bits & cl.device_type.CPU, bits & cl.device_type.GPU
    shares_memory = _field(cl, device, "host_unified_memory")
    return {
        "kind": "cpu" if is_cpu else "gpu" if is_gpu else "accelerator",
        "name": (_field(cl, device, "name") or "").strip() or None,
        "memory": _field(cl, device, "global_mem_size"),
        "integrated": None if shares_memory is None else bool(shares_memory),
        "compute_units": _field(cl, device, "max_compute_units"),
    }


def _field(cl: Any, device: Any, name: str) -> Any:
    try:
        return getattr(device, name)
    except (cl.Error, UnicodeError, AttributeError):
        return None
