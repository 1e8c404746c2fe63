"""`builds()` reads the device code in any package's libraries, which may be damaged."""

import importlib
import os
import re
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings, strategies as st

import lazyaccel
from lazyaccel import Build, builds
from lazyaccel._backends import device_code
from lazyaccel._host import packages
from lazyaccel._tools.extensions import installed_extensions as extensions
from lazyaccel._tools.snapshots import take
from lazyaccel.testing import simulate
from support import needs
from support.binaries import bundle, compressed, cuda_library, dll, elf, fatbin
from support.running import shown
from support.specimens import MACHINES, torch_for

TRAP = "raise SystemExit('this package was imported')"
ZSTDS = ("compression.zstd", "backports.zstd", "zstandard")
LONGER = int(os.environ.get("LAZYACCEL_TEST_FUZZ", 0))
SPECIMENS = [
    elf({".nv_fatbin": fatbin("sm_80", "sm_90a") + fatbin("compute_90")}, ["libcudart.so.12"]),
    elf({".hip_fatbin": bundle("gfx942") + bytes(40) + compressed(bundle("gfx90a:xnack-"))}),
    dll(".nv_fatbin", fatbin("sm_75")),
]


@pytest.fixture
def kernels(install):
    def with_libraries(*contents):
        paths = {f"kernels/ops/_C{n}.abi3.so": each for n, each in enumerate(contents)}
        install({"kernels/__init__.py": TRAP, **paths})
        return builds("kernels")

    return with_libraries


def test_architectures_are_gathered_from_every_library(kernels):
    runtime = ["libc.so.6", "libcudart-45e7f3ed.so.12"]
    found = kernels(
        cuda_library("sm_100f", "compute_80", "sm_80", needs=runtime),
        elf({".nv_fatbin": fatbin("sm_90a") + bytes(5) + fatbin("sm_80")}, runtime),
        elf({".text": b"for the CPU"}),
        b"INPUT(-lkernels)",
    )
    assert found == (Build("kernels", "cuda", "12", ("sm_80", "sm_90a", "sm_100f", "compute_80")),)
    assert lazyaccel.is_built("cuda", "kernels")
    assert not lazyaccel.is_built("rocm", "kernels")


def test_each_backend_has_its_own_build(kernels):
    bundles = bundle("gfx90a:xnack-") + bytes(3000) + compressed(bundle("gfx11-generic"), version=2)
    assert kernels(
        dll(".nv_fatbin", fatbin("sm_75")),
        elf({".hip_fatbin": bundles}, ["libamdhip64.so.7"]),
        elf({"__CLANG_OFFLOAD_BUNDLE__sycl-spir64": b"code"}),
    ) == (
        Build("kernels", "cuda", None, ("sm_75",)),
        Build("kernels", "rocm", "7", ("gfx90a", "gfx11-generic")),
        Build("kernels", "xpu"),
    )


@pytest.mark.parametrize(
    "name", [ZSTDS[0], *(pytest.param(name, marks=pytest.mark.wheels) for name in ZSTDS[1:])]
)
def test_a_compressed_bundle_needs_one_of_the_zstd_modules(kernels, monkeypatch, name):
    zstd = pytest.importorskip(name)
    library = elf({".hip_fatbin": compressed(bundle("gfx942") + bytes(1 << 24), zstd.compress)})
    for other in {*ZSTDS} - {name}:
        monkeypatch.setitem(sys.modules, other, None)
    assert kernels(library) == (Build("kernels", "rocm", None, ("gfx942",)),)
    monkeypatch.setitem(sys.modules, name, None)
    assert kernels(library) == (Build("kernels", "rocm"),)


def test_libraries_outside_the_folder_are_found_through_the_record(install):
    outside = {
        "attention_cuda.cpython-311-x86_64-linux-gnu.so": cuda_library("sm_80"),
        "attention.libs/libcore-1f2e.so.4.6": cuda_library("sm_90"),
        "attention.libs/libcudnn-9a8b.so.9": cuda_library("sm_50"),  # NVIDIA's, not its own
    }
    paths = {"attention/__init__.py": TRAP, "tools/__init__.py": TRAP, **outside}
    record = "".join(f"{path},sha256=x,1\r\n" for path in paths)
    install({**paths, "attention-2.8.dist-info/RECORD": record})
    assert builds("attention")[0].archs == ("sm_80", "sm_90")
    assert builds("tools") == ()
    assert "attention" in extensions()


def test_a_package_that_is_one_library(install):
    name = f"lone{importlib.machinery.EXTENSION_SUFFIXES[-1]}"
    install({name: cuda_library("sm_86"), "lone-1.dist-info/RECORD": f"{name},,"})
    assert builds("lone")[0].archs == ("sm_86",)
    assert "lone" in extensions()


def test_an_editable_install_is_listed(install, monkeypatch):
    site = install(
        {
            "engine-1.0.dist-info/RECORD": "__editable__.engine-1.0.pth,,",
            "checkout/engine/__init__.py": TRAP,
            "checkout/engine/_C.so": cuda_library("sm_90"),
        }
    )
    monkeypatch.syspath_prepend(site / "checkout")
    assert "engine" in extensions()


def test_a_package_without_device_code():
    assert builds("json") == builds("paddle") == ()
    with pytest.raises(ValueError, match=r"'json'.*device code"):
        lazyaccel.current(package="json")


@pytest.mark.parametrize("name", ["flash-attn", "not_installed", "json.decoder", "", None])
def test_a_name_that_cannot_be_imported(name):
    with pytest.raises(ValueError, match="give the name that you import"):
        builds(name)


def test_torch_states_its_targets_in_a_header(install):
    install(torch_for("sm_90a", "sm_120", "compute_120"))
    assert builds("torch")[0] == Build("torch", "cuda", "13.0", ("sm_90a", "sm_120", "compute_120"))


def test_a_torch_without_that_header_is_read_from_its_library(install):
    install(
        {
            "torch/__init__.py": TRAP,
            "torch/version.py": "hip = '7.1.2'",
            "torch/lib/libtorch_hip.so": elf({".hip_fatbin": bundle("gfx942", "gfx1100")}),
        }
    )
    assert builds("torch")[0] == Build("torch", "rocm", "7.1.2", ("gfx942", "gfx1100"))


def test_a_framework_that_compiles_at_run_time_has_no_list(install):
    install({"cupy/__init__.py": TRAP, "cupy/cub.so": cuda_library("sm_75")})
    assert builds("cupy")[0].archs is None


class TestSimulation:
    @pytest.mark.slow
    def test_a_snapshot_carries_architectures(self, machine, install):
        machine.nvidia(1)
        extension = {"ops/__init__.py": TRAP, "ops/_C.so": cuda_library("sm_75")}
        install({**torch_for("sm_90"), **extension, "ops-1.dist-info/RECORD": "ops/_C.so,,"})
        before, snapshot = (builds("torch"), builds("ops")), take()
        install({**torch_for("sm_50"), "ops/_C.so": cuda_library("sm_50")})
        with simulate(snapshot):
            assert (builds("torch"), builds("ops")) == before
            assert take()["packages"]["code:ops"] == snapshot["packages"]["code:ops"]

    def test_an_older_snapshot_does_not_borrow_the_hosts(self, install):
        install(torch_for("sm_50"))
        with simulate({**MACHINES["cuda"][1], "builds": {"torch": {"cuda": "12.8"}}}):
            assert builds("torch") == (Build("torch", "cuda", "12.8"),)
            assert extensions() == ()

    def test_built_takes_builds(self):
        torch, ops = (
            Build("torch", "cuda", "13.0", ("sm_90",)),
            Build("ops", "cuda", "12", ("sm_80",)),
        )
        with simulate(cuda=1, built=[torch, ops, "opencl"]):
            assert builds("torch") + builds("ops") == (torch, ops)
            assert extensions() == ("ops",)
            assert [lazyaccel.current(package=each) for each in ("torch", "ops")] == ["cuda", None]

    @pytest.mark.parametrize(
        ("built", "words"),
        [
            (Build("torch", "cuda"), "takes lists"),
            ([Build("torch", "cuda", archs="sm_90")], "archs is a tuple"),
            ([Build("flash-attn", "cuda")], "can be imported"),
            ([Build("ops", "cuba")], "unknown backend"),
        ],
    )
    def test_builds_that_make_no_sense(self, built, words):
        with pytest.raises(ValueError, match=words), simulate(built=built):
            pass

    @pytest.mark.parametrize("code", [[], {"cuda": {"toolkit": None, "archs": [90]}}, {"cuda": {}}])
    def test_a_snapshot_whose_code_makes_no_sense(self, code):
        snapshot = {"files": {}, "packages": {"code:torch": code}}
        with pytest.raises(ValueError, match="code:torch"), simulate(snapshot):
            pass


class TestDamage:
    def test_one_truncated_library_makes_the_list_unknown(self, kernels):
        whole = cuda_library("sm_90")
        assert kernels(whole[:-10]) == kernels(whole, whole[:40]) == (Build("kernels", "cuda"),)

    def test_a_truncated_library_gains_no_backend(self, kernels):
        whole = elf({"__CLANG_OFFLOAD_BUNDLE__sycl-spir64": b"code"}, ["libsycl.so.8"])
        assert kernels(whole[:-10]) == (Build("kernels", "xpu"),)

    @pytest.mark.parametrize("filler", [bytes(1), fatbin()], ids=["zeros", "empty units"])
    def test_an_endless_section_is_given_up(self, kernels, monkeypatch, filler):
        monkeypatch.setattr("lazyaccel._backends.binary._MOST_READS", 1000)
        library = elf({".nv_fatbin": fatbin("sm_90") + filler * 100_000})
        assert kernels(library) == (Build("kernels", "cuda"),)

    @needs.posix
    def test_a_pipe_or_a_looping_link_in_a_librarys_place(self, kernels, install):
        kernels(cuda_library("sm_90"))
        folder = install({}) / "kernels"
        os.mkfifo(folder / "pipe.so")
        (folder / "loop.so").symlink_to("loop.so")
        (folder / "again").symlink_to(".")
        assert builds("kernels")[0].archs == ("sm_90",)

    @needs.linux
    @pytest.mark.parametrize("closed", ["kernels/ops/_C0.abi3.so", "kernels/ops"])
    def test_a_library_that_may_not_be_read_could_hold_anything(self, kernels, install, closed):
        code = "import lazyaccel; show([vars(each) for each in lazyaccel.builds('kernels')])"
        kernels(cuda_library("sm_90"))
        (install({}) / closed).chmod(0)
        unknown = [Build("kernels", name) for name in ("cuda", "rocm", "xpu")]
        assert shown(code) == list(map(vars, unknown))
        install({"kernels/other.so": cuda_library("sm_80")})
        assert shown(code) == [vars(unknown[0])]

    @pytest.mark.parametrize("whole", SPECIMENS, ids=["cuda", "rocm", "dll"])
    def test_no_truncation_gives_a_shorter_list(self, tmp_path, whole):
        path = tmp_path / "library.so"
        path.write_bytes(whole)
        right = device_code.code_in([str(path)])
        for size in range(0, len(whole), 3):
            path.write_bytes(whole[:size])
            for backend, code in device_code.code_in([str(path)]).items():
                assert code["archs"] in (None, right[backend]["archs"])

    @pytest.mark.slow
    @settings(
        max_examples=600 * LONGER or 200,
        derandomize=not LONGER,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.data())
    def test_any_corruption_is_read_in_bounded_memory(self, tmp_path, data):
        library = bytearray(data.draw(st.sampled_from(SPECIMENS)))
        extremes = st.sampled_from([b"\xff" * 8, bytes(8), b"\xff\xff\xff\x7f"])
        changes = st.tuples(st.integers(0, len(library) - 1), extremes | st.binary(max_size=8))
        for at, new in data.draw(st.lists(changes, min_size=1, max_size=6)):
            library[at : at + len(new)] = new
        (tmp_path / "library.so").write_bytes(library)
        tracemalloc.start()
        try:
            found = device_code.read(tmp_path / "library.so")
            assert tracemalloc.get_traced_memory()[1] < 4 << 20
        finally:
            tracemalloc.stop()
        for archs in found.archs.values():
            assert all(re.fullmatch(r"[\w-]+", arch) for arch in archs or ())


def cuobjdump(*arguments):
    tool = Path(packages.folders("triton")[0], "backends/nvidia/bin/cuobjdump")
    return subprocess.run([tool, *arguments], capture_output=True, text=True).stdout


def listed_by_cuobjdump(paths):
    archs = set()
    for path in paths:
        listing = cuobjdump("--list-elf", "--list-ptx", path)
        for number, kind in re.findall(r"\.sm_(\w+)\.(cubin|ptx)", listing):
            archs.add(f"{'sm' if kind == 'cubin' else 'compute'}_{number}")
    return archs


@pytest.mark.wheels
class TestRealBinaries:
    @pytest.mark.parametrize("package", ["bitsandbytes", "torchao"])
    def test_a_wheel_agrees_with_cuobjdump(self, package):
        paths = Path(packages.folders(package)[0]).rglob("*.so")
        assert set(builds(package)[0].archs) == listed_by_cuobjdump(paths)

    def test_family_code_agrees_with_cuobjdump(self):
        # Its list drops the "f", which only the code's own header shows.
        (path,) = Path(packages.folders("cupy")[0]).glob("random/_generator_api*.so")
        theirs = set(re.findall(r"elf code:\n=+\narch = (\w+)", cuobjdump("-res-usage", path)))
        ours = {arch for arch in device_code.read(path).archs["cuda"] if arch.startswith("sm_")}
        assert "sm_100f" in ours
        assert ours == theirs

    def test_a_rocm_library_agrees_with_the_whole_of_its_bundles(self):
        import zstandard

        named = set()
        for path in Path(packages.folders("bitsandbytes")[0]).glob("*rocm*.so"):
            for frame in path.read_bytes().split(b"CCOB")[1:]:
                unpacker = zstandard.ZstdDecompressor(max_window_size=1 << 31).decompressobj()
                whole = unpacker.decompress(frame[frame.index(zstandard.FRAME_HEADER) :])
                named.update(re.findall(rb"amdhsa--(gfx[0-9a-f]+)\b", whole))
        _, rocm, xpu = builds("bitsandbytes")
        assert set(rocm.archs) == {name.decode() for name in named}
        assert xpu == Build("bitsandbytes", "xpu")

    def test_torch_agrees_with_itself_and_with_its_library(self):
        ours, theirs = shown(
            """
            import lazyaccel
            ours = lazyaccel.builds("torch")[0].archs
            assert "torch" not in sys.modules
            import torch
            show([ours, torch._C._cuda_getArchFlags().split()])
            """
        )
        library = f"{packages.folders('torch')[0]}/lib/libtorch_cuda.so"
        assert ours == theirs == device_code.code_in([str(library)], 16)["cuda"]["archs"]

    def test_the_rules_agree_with_torchs(self):
        differences = shown(
            """
            import torch
            from lazyaccel._backends.cuda import runs
            tables = {  # Between them, torch warns on an Orin of code that runs.
                "12.8": (50, torch.cuda.DEVICE_REQUIREMENT),
                "13.2": (75, torch.cuda.DEVICE_REQUIREMENT_POST_JETSON_SBSA_UNIFICATION),
            }
            show([
                (toolkit, code, gpu) for toolkit, (oldest, table) in tables.items()
                for code in table for gpu in table if code >= oldest
                if runs(f"sm_{code}", divmod(gpu, 10), toolkit) != (gpu in table[code])
            ])
            """
        )
        assert differences == []

    def test_the_environments_extensions(self):
        found = set(extensions())
        assert {"bitsandbytes", "torchao"} <= found <= {"bitsandbytes", "torchao", "torchvision"}

    @pytest.mark.parametrize(
        ("options", "archs"),
        [
            (["-arch=sm_80"], {"sm_80", "compute_80"}),
            (["-gencode=arch=compute_90a,code=[sm_90a,compute_90a]"], {"sm_90a", "compute_90a"}),
            (["-gencode=arch=compute_100f,code=sm_100f", "-no-compress"], {"sm_100f"}),
        ],
    )
    def test_a_library_that_nvcc_builds(self, install, options, archs):
        toolkit = Path(packages.folders("nvidia")[0], "cu13")
        site = install({"own/__init__.py": TRAP, "k.cu": "__global__ void k(int *x) { *x = 1; }"})
        command = [toolkit / "bin/nvcc", f"-L{toolkit}/lib", "-shared", "-Xcompiler=-fPIC"]
        command += ["-nodlink", "k.cu", "-o", "own/k.so"]
        subprocess.run([*command, *options], cwd=site, check=True)
        assert set(builds("own")[0].archs) == archs


CUDART = b"CUDA driver version is insufficient for CUDA runtime version\0cuMemAllocAsync\0"


@pytest.mark.parametrize(
    ("constants", "toolkit"),
    [
        (CUDART, "11"),
        (CUDART + b"cuLibraryLoadData\0", "12"),
        (bytes((8 << 20) - 30) + CUDART + b"cuLibraryLoadData\0cuCtxGetDevice_v2\0", "13"),
        (b"cuCtxGetDevice_v2\0", None),  # It calls the driver by itself.
    ],
    ids=["11", "12", "far", "none"],
)
def test_a_runtime_that_is_linked_in_gives_the_toolkit(kernels, constants, toolkit):
    library = elf({".nv_fatbin": fatbin("sm_90"), ".rodata": constants})
    borrower = cuda_library("sm_90")  # It has its runtime from the first.
    assert kernels(library, borrower) == (Build("kernels", "cuda", toolkit, ("sm_90",)),)


@pytest.mark.wheels
@pytest.mark.parametrize("kept", [".data/_wheel.json", None])
def test_cupy_under_its_plain_name_gives_its_toolkit(install, kept):
    """conda's has that file, and a build from source has only the libraries."""
    (real,) = map(Path, packages.folders("cupy"))
    files = {kept: (real / kept).read_text()} if kept else {}
    files = {f"cupy/{name}": text for name, text in {"__init__.py": TRAP, **files}.items()}
    install(files | ({"cupy_backends/__init__.py": TRAP} if kept else {}))
    assert builds("cupy") == (Build("cupy", "cuda", "13"),)
