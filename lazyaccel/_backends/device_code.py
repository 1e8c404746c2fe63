"""Finds an installed package's libraries, and reads which devices they hold code for."""

import os
import stat
import struct
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice

from .._host import files, packages
from .._host.cache import cached
from .._host.guest import hints, is_shortage, swallow
from .._records import Record
from .binary import LARGEST_READ, Binary, DamagedError, Tables
from .catalogue import ADDED, CATALOGUE

_FATBIN, _BUNDLE, _COMPRESSED = b"\x50\xed\x55\xba", b"__CLANG_OFFLOAD_BUNDLE__", b"CCOB"
_CUDA_KINDS = {1: "compute", 2: "sm"}
_CUDA_SUFFIXES = {0x100000: "a", 0x200000: "f"}
_COMPRESSED_HEADERS = {2: "<6xHI12x", 3: "<6xHQ16x"}  # by version: the method and the whole size
_ZLIB = 0
_LIST_SIZE = 8 << 10  # A bundle's list of targets fits in this, and so does the padding after it.
_BLOCK_SIZE = 132 << 10  # zstd gives nothing until it has a whole block.
# CUDA's runtime does not spell out its version. It has this message, and names each driver call
# that it uses, so one that is new in each major version tells them apart.
_CUDART_MESSAGE = b"CUDA driver version is insufficient for CUDA runtime version"
_CUDART_CALLS = {b"cuCtxGetDevice_v2": "13", b"cuLibraryLoadData": "12", b"cuMemAllocAsync": "11"}
# Not the bundle's own magic, which SYCL has too.
_MARKS = {"cuda": (b"libcuda", _FATBIN), "rocm": (b"amdhip64", b"amdhsa"), "xpu": (b"libsycl",)}

Unit = tuple[set[str], int]  # the architectures of one source file, and where the next begins

# A wheel may bundle the vendor's libraries, whose code says nothing of the wheel's own.
_VENDORS_OWN = (
    *("cublas", "cudart", "cudnn", "cufft", "cufile", "cupti", "curand", "cusolver", "cusparse"),
    *("cutensor", "checkpoint.", "nccl", "npp", "nvblas", "nvjitlink", "nvjpeg", "nvperf", "nvrtc"),
    *("nvshmem", "nvinfer", "pcsampling", "amdhip", "hipblas", "hipfft", "hiprand", "hipsolver"),
    *("hipsparse", "miopen", "rccl", "rocblas", "rocfft", "rocrand", "rocsolver", "rocsparse"),
)
_WITHOUT_LIBRARIES = ("__pycache__", "include", "node_modules")
_LONGEST_LIST = 16 << 20


class Library(Record):
    """What one library holds, by backend. Architectures that cannot be read are None."""

    archs: dict[str, set[str] | None]
    toolkits: dict[str, str]
    is_damaged: bool = False
    is_closed: bool = False  # It could not be opened or read, so it may hold anything.


# A package's libraries


def code_in(
    paths: Iterable[str], most_units: int | None = None
) -> "dict[str, dict[str, hints.Any]]":
    """Each backend that these libraries hold code for, with its "toolkit" and "archs"."""
    libraries, code = list(read_all(paths, most_units).values()), {}
    is_whole = not any(each.is_damaged for each in libraries)
    for backend in sorted({backend for each in libraries for backend in each.archs}):
        holders = [each for each in libraries if backend in each.archs]
        toolkits = {each.toolkits[backend] for each in holders if backend in each.toolkits}
        lists = [each.archs[backend] for each in holders]
        archs = {arch for each in lists for arch in each or ()}
        code[backend] = {
            # With a library for each toolkit, the package picks one as it is imported.
            # One that shows none has its runtime from another.
            "toolkit": toolkits.pop() if len(toolkits) == 1 else None,
            "archs": sorted(archs, key=_order) if is_whole and all(lists) else None,
        }
    if not code and any(each.is_closed for each in libraries):
        return {backend: {"toolkit": None, "archs": None} for backend in _MARKS}
    return code


def read_all(paths: Iterable[str], most_units: int | None = None) -> dict[str, Library]:
    """What each library holds, the largest first. Whatever is plainly no file is left out."""
    sizes = {}
    for path in map(files.resolve_real, paths):
        try:
            status = os.stat(path)
        except OSError as error:
            swallow(error, strict=True)
            if isinstance(error, PermissionError) or is_shortage(error):
                sizes[path] = 0
            continue
        # `libraries_of` lists a folder only if it cannot look inside.
        if stat.S_ISREG(status.st_mode) or not os.access(path, os.R_OK):
            sizes[path] = status.st_size
    ordered = sorted(sizes, key=sizes.__getitem__, reverse=True)
    return {path: read(path, most_units) for path in ordered}


def has_cudnn() -> bool:
    """Whether cuDNN lies anywhere that TensorFlow would look. Off Linux, it is assumed to."""
    if sys.platform != "linux" or packages.entries("nvidia", "cudnn/lib"):
        return True
    searched = [*os.environ.get("LD_LIBRARY_PATH", "").split(":"), f"{sys.prefix}/lib"]
    if any(name.startswith("libcudnn.") for path in searched for name in files.names_real(path)):
        return True
    # Nix has no such cache, and gives each library its own search path.
    known = files.read_real("/etc/ld.so.cache", _LONGEST_LIST)
    return known is None or "libcudnn." in known


def _order(arch: str) -> tuple[bool, int, str]:
    """Oldest first, and PTX last."""
    return arch.startswith("compute_"), len(arch.rstrip("af") if "_" in arch else arch), arch


def libraries_of(package: str) -> list[str]:
    """The paths of a package's own libraries, and of any folder in it that cannot be listed."""
    found: list[str] = []
    for folder in packages.folders(package):
        found += _walk(folder)
        found += recorded(os.path.dirname(folder)).get(package, ())
    if not found and _is_library(module := packages.origin(package) or ""):
        found.append(module)
    return found


def _walk(folder: str) -> list[str]:
    # Not os.walk, which swallows errors that may be the host's.
    found: list[str] = []
    try:
        with os.scandir(folder) as listing:
            entries = list(listing)
        for entry in entries:
            if not entry.is_dir(follow_symlinks=False):
                found += [f"{folder}/{entry.name}"] if _is_library(entry.name) else []
            elif entry.name not in _WITHOUT_LIBRARIES and not entry.name.startswith("."):
                found += _walk(f"{folder}/{entry.name}")
    except OSError as error:
        swallow(error, strict=True)
        if is_shortage(error):
            raise
        if isinstance(error, PermissionError):
            found.append(folder)
    return found


def _is_library(path: str) -> bool:
    stem, _, version = path.rpartition(".so.")
    if not (path.endswith((".so", ".dll", ".pyd")) or (stem and version[:1].isdigit())):
        return False
    name = os.path.basename(path).lower()
    is_shared = name.startswith("lib") or name.endswith(".dll")  # rather than a Python module
    return not (is_shared and name.removeprefix("lib").startswith(_VENDORS_OWN))


@cached
def recorded(site: str) -> dict[str, list[str]]:
    """The packages that a folder's distributions may give libraries, with any that lie apart."""
    found: dict[str, list[str]] = {}
    for entry in files.names_real(site):
        if not entry.endswith((".dist-info", ".egg-info")):
            continue
        namesake = entry.replace("-", ".").partition(".")[0].lower()
        rows = _lines(f"{site}/{entry}/RECORD")
        tops = {row.partition("/")[0] for row in rows} - {"__pycache__"}
        # Nearly every row is a module or a header, and an environment has 100,000 of them.
        paths = [r.partition(",")[0] for r in rows if ".so" in r or ".dll" in r or ".pyd" in r]
        folders = set(filter(str.isidentifier, tops))
        for path in filter(_is_library, paths):
            if (top := path.partition("/")[0]) in folders:
                found.setdefault(top, [])
                continue
            # flash_attn's library lies beside its folder, and auditwheel's go in NAME.libs.
            for owner in folders & {namesake} or folders or [top.partition(".")[0]]:
                found.setdefault(owner, []).append(f"{site}/{path}")
        if not folders and (not rows or any(".pth," in row for row in rows)):
            # Debian's distributions list no files, and an editable one's are elsewhere.
            for name in _lines(f"{site}/{entry}/top_level.txt") or [namesake]:
                found.setdefault(name, [])
    return found


def _lines(path: str) -> list[str]:
    lines = (files.read_real(path, _LONGEST_LIST) or "").splitlines()
    return [line for line in lines if "\0" not in line]  # No path can hold one.


# The device code in one library


def read(path: str, most_units: int | None = None) -> Library:
    """The device code in a library, or in so many of its first source files: 0 for the toolkit."""
    try:
        with open(path, "rb", buffering=0) as file:
            return _read(Binary(file), most_units)
    except DamagedError:
        return Library(dict.fromkeys(_marked(path)), {}, is_damaged=True)
    except OSError as error:
        swallow(error, strict=True)
        if is_shortage(error):
            raise
        return Library({}, {}, is_damaged=True, is_closed=True)


def _read(binary: Binary, most_units: int | None) -> Library:
    tables = binary.tables()
    archs: dict[str, set[str] | None] = {}
    toolkits = {}
    for backend, vendor in {**ADDED, **CATALOGUE}.items():
        for start, layout in vendor.sections.items():
            for place in tables.places(start):
                archs[backend] = _archs(binary, place, layout, most_units)
        # libcudart.so.13, or libcudart-45e7f3ed.so.12 where a wheel bundles it
        for name in (each.decode("latin-1") for each in tables.needed if vendor.runtime):
            major = files.number(name.partition(".so.")[2].partition(".")[0])
            if major and name.startswith(vendor.runtime):
                toolkits[backend] = str(major)
    may_hold_cudart = not toolkits and ("cuda" in archs or most_units == 0)
    if may_hold_cudart and (version := _static_cudart(binary, tables)):
        toolkits["cuda"] = version
    return Library(archs, toolkits)


def _archs(binary: Binary, place: range, layout: str | None, most: int | None) -> set[str] | None:
    try:
        units = _units(binary, place, FORMATS[layout]) if layout else iter(())
        return set().union(*islice(units, most)) or None
    except (DamagedError, UnicodeError, struct.error):
        return None


def _static_cudart(binary: Binary, tables: Tables) -> str | None:
    """The major version of a runtime that is linked in, as nvcc does by default."""
    found, step = set(), LARGEST_READ - len(_CUDART_MESSAGE)
    with suppress(DamagedError):  # The constants are too large, which casts no doubt on the code.
        for place in tables.places(".rodata"):
            for at in place[::step]:
                data = binary.read(at, min(LARGEST_READ, place.stop - at))
                found |= {text for text in (_CUDART_MESSAGE, *_CUDART_CALLS) if text in data}
        if _CUDART_MESSAGE in found:
            return next((major for call, major in _CUDART_CALLS.items() if call in found), None)
    return None


def _marked(path: str) -> list[str]:
    """The backends that a damaged library still shows at its start."""
    try:
        with open(path, "rb") as file:
            start = file.read(1 << 20)
    except OSError as error:
        swallow(error, strict=True)
        return []
    return [backend for backend, marks in _MARKS.items() if any(mark in start for mark in marks)]


def _units(
    binary: Binary, section: range, read_unit: Callable[[Binary, int], Unit]
) -> Iterator[set[str]]:
    at = section.start
    while at < section.stop:
        if binary.read(at, 1) == b"\0":
            ahead = binary.read(at, min(_LIST_SIZE, section.stop - at))
            at += len(ahead) - len(ahead.lstrip(b"\0"))
        if at < section.stop:
            archs, after = read_unit(binary, at)
            if not at < after <= section.stop:
                raise DamagedError
            yield archs
            at = after


def _cuda_unit(binary: Binary, at: int) -> Unit:
    # NVIDIA documents only the outer header, in fatbinary.h. The tests compare with cuobjdump.
    magic, header_size, size = binary.unpack("<4s2xHQ", at)
    at, end, archs = at + header_size, at + header_size + size, set()
    while magic == _FATBIN and at < end:
        kind, header_size, size, number, flags = binary.unpack("<H2xIQ12xI8xQ", at)
        if header_size < 48 or not 10 <= number < 1000:
            raise DamagedError
        if kind in _CUDA_KINDS:
            suffix = next((s for flag, s in _CUDA_SUFFIXES.items() if flags & flag), "")
            archs.add(f"{_CUDA_KINDS[kind]}_{number}{suffix}")
        at += header_size + size
    if magic != _FATBIN or at != end:
        raise DamagedError
    return archs, end


def _rocm_unit(binary: Binary, at: int) -> Unit:
    # Source: clang.llvm.org/docs/ClangOffloadBundler.html
    magic, version = binary.unpack("<4sH", at)
    if magic == _COMPRESSED and version in _COMPRESSED_HEADERS:
        method, size = binary.unpack(_COMPRESSED_HEADERS[version], at)
        header_size = struct.calcsize(_COMPRESSED_HEADERS[version])
        if size <= header_size:
            raise DamagedError
        packed = binary.read(at + header_size, min(size - header_size, _BLOCK_SIZE))
        return _parse_bundle(_unpack_start(packed, method))[0], at + size
    archs, size = _parse_bundle(binary.read(at, min(_LIST_SIZE, binary.size - at)))
    return archs, at + size


def _parse_bundle(data: bytes) -> Unit:
    magic, count = struct.unpack_from("<24sQ", data)
    if magic != _BUNDLE:
        raise DamagedError
    at, end, archs = 32, 0, set()
    for _ in range(count):
        offset, size, length = struct.unpack_from("<QQQ", data, at)
        at, end = at + 24 + length, max(end, offset + size)
        if at > len(data):
            raise DamagedError
        # hipv4-amdgcn-amd-amdhsa--gfx90a:xnack-, or host-x86_64-unknown-linux-gnu-
        name = data[at - length : at].decode("ascii")
        if not name.startswith("host"):
            target = "-".join(name.split("-")[4:]).lstrip("-").partition(":")[0]
            if not target.replace("-", "").isalnum():
                raise DamagedError
            archs.add(target)
    return archs, max(at, end)


def _unpack_start(packed: bytes, method: int) -> bytes:
    """The first bytes of a compressed bundle."""
    try:
        if method == _ZLIB:
            import zlib

            return zlib.decompressobj().decompress(packed, _LIST_SIZE)
        if zstd := zstd_module():
            unpacker = zstd.ZstdDecompressor()
            if hasattr(unpacker, "stream_reader"):  # zstandard's
                return bytes(unpacker.stream_reader(packed).read(_LIST_SIZE))
            return bytes(unpacker.decompress(packed, _LIST_SIZE))
    except Exception as error:  # Each module has an error of its own.
        swallow(error)
        raise DamagedError from error
    raise DamagedError("no zstd module is installed")


def zstd_module() -> "hints.Any":
    for name in ("compression.zstd", "backports.zstd", "zstandard"):
        try:
            return __import__(name, fromlist=["_"])
        except ImportError:
            continue
    return None


FORMATS = {"fatbin": _cuda_unit, "bundle": _rocm_unit}
