"""Writes the smallest libraries that hold device code, for tests that have no compiler."""

import struct
import zlib

BUNDLE = b"__CLANG_OFFLOAD_BUNDLE__"


def fatbin(*archs):
    entries = b""
    for arch in archs:
        kind, _, target = arch.partition("_")
        flags = {"a": 0x100000, "f": 0x200000}.get(target[-1], 0)
        fields = (2 if kind == "sm" else 1, 64, 8, int(target.rstrip("af")), flags)
        entries += struct.pack("<H2xIQ12xI8xQ16x", *fields) + b"payload."
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(entries)) + entries


def bundle(*targets):
    names = ["host-x86_64-unknown-linux-gnu-", *(f"hipv4-amdgcn-amd-amdhsa--{t}" for t in targets)]
    entries = (struct.pack("<QQQ", 1024, 8, len(name)) + name.encode() for name in names)
    return (BUNDLE + struct.pack("<Q", len(names)) + b"".join(entries)).ljust(1024) + b"payload."


def compressed(data, compress=zlib.compress, version=3):
    packed, method = compress(data), int(compress is not zlib.compress)
    layout = {2: "<4sHHII8x", 3: "<4sHHQQ8x"}[version]
    size = struct.calcsize(layout) + len(packed)
    return struct.pack(layout, b"CCOB", version, method, size, len(data)) + packed


def elf(sections, needs=()):
    """A library with these sections, given as {name: bytes}."""
    names = "\0".join(["", *sections, *needs, ""]).encode()
    dynamic = b"".join(struct.pack("<QQ", 1, names.index(each.encode())) for each in needs)
    parts = [(0, 3, names), (0, 6, dynamic)]
    parts += [(names.index(name.encode()), 1, data) for name, data in sections.items()]
    body, table = b"", b""
    for name, kind, data in parts:
        table += struct.pack("<II16xQQI20x", name, kind, 64 + len(body), len(data), 0)
        body += data
    return struct.pack("<40sQ12xHH", b"\x7fELF\2\1", 64 + len(body), len(parts), 0) + body + table


def dll(name, data):
    headers = struct.pack("<60sI4s2xH12xH2x", b"MZ", 64, b"PE", 1, 0)
    section = struct.pack("<8sI4xII16x", name.encode()[:8], len(data), len(data) + 7, 128)
    return headers + section + data + b"padding"


def cuda_library(*archs, needs=()):
    return elf({".nv_fatbin": fatbin(*archs)}, needs)
