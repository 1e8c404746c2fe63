"""doctor on installs that cannot load. Where it can, a real import gives the right answer."""

import json
import os
import re
import sys
from pathlib import Path

import pytest

import lazyaccel
from lazyaccel._host import packages
from lazyaccel._tools.doctor import findings, install_findings, summary, version_of
from lazyaccel._tools.snapshots import take
from lazyaccel.testing import simulate
from support import native, needs
from support.binaries import cuda_library, elf, fatbin
from support.running import cli, run

KERNELS = (
    '__attribute__((section(".nv_fatbin"), used)) static const unsigned char code[] = '
    f"{{{','.join(map(str, fatbin('sm_90')))}}};\n"
)
NCCL, CUBLAS = "nvidia/nccl/lib/libnccl.so.2", "nvidia/cublas/lib/libcublas.so.98"


@pytest.fixture(autouse=True)
def site(install, machine, monkeypatch):
    """One H100, and no packages but the test's own, in an active environment of pip's."""
    machine.nvidia(1)
    folder = install({})
    monkeypatch.setattr(sys, "path", [each for each in sys.path if "-packages" not in each])
    monkeypatch.setattr(sys, "prefix", str(folder))
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    for name in ("LD_LIBRARY_PATH", "LD_PRELOAD", "CONDA_PREFIX"):
        monkeypatch.delenv(name, raising=False)
    return folder


@pytest.fixture
def wheel(install):
    """Install a distribution, given as "NAME VERSION". A file that is None is there already."""

    def add(release, *requirements, files=None):
        name, version = release.split()
        info = f"{name.replace('-', '_')}-{version}.dist-info"
        files = files or {f"{name.replace('-', '_')}/__init__.py": ""}
        site = install({path: data for path, data in files.items() if data is not None})
        sizes = {path: (site / path).stat().st_size for path in files}
        headers = [f"Name: {name}", f"Version: {version}"]
        headers += (f"Requires-Dist: {each}" for each in requirements)
        record = "".join(f"{path},sha256={size:x},{size}\r\n" for path, size in sizes.items())
        install({f"{info}/METADATA": "\n".join(headers) + "\n\nText", f"{info}/RECORD": record})
        return site / info

    return add


def torch_files(**more):
    return {"torch/__init__.py": "", "torch/version.py": "cuda = '13.0'", **more}


def extension(name):
    return {f"{name}/__init__.py": "", f"{name}/_C.so": cuda_library("sm_90")}


def found():
    return [(each.code, each.package, each.is_fault) for each in install_findings()]


def said():
    return " ".join(f"{each.problem} {each.advice}" for each in install_findings())


class TestRequirements:
    @pytest.mark.parametrize("library", [cuda_library("sm_90"), b"for the CPU"], ids=["gpu", "cpu"])
    def test_an_extension_for_another_torch(self, wheel, library):
        wheel("torch 2.14.1", files=torch_files())
        files = {"torchvision/__init__.py": "", "torchvision/_C.so": library}
        wheel("torchvision 0.23.0", "torch (==2.8.0)", files=files)
        assert found()[0] == ("unmet-requirement", "torchvision", True)
        assert "torchvision 0.23.0 requires torch==2.8.0, but torch 2.14.1 is installed" in said()
        assert "Checked" not in summary(findings())

    @pytest.mark.parametrize(
        ("label", "is_fault"),
        [
            *[("cu128torch2.8", True), ("pt28cu128", True), ("cu13torch2.14cxx11abitrue", False)],
            *[("torch2140cu130", False), ("cu130torch2.10.0andhigher.post4", False)],
            *[("pt201cu118", False), ("opt20240101", False), ("pt20cu118", True)],
        ],
    )
    def test_a_torch_that_only_the_version_names(self, wheel, label, is_fault):
        wheel("torch 2.14.1", files=torch_files())
        wheel(f"flash-attn 2.8.3+{label}", "torch", files=extension("flash_attn"))
        assert found() == [("unmet-requirement", "flash_attn", True)] * is_fault

    def test_a_cpu_extension_that_states_no_requirement(self, wheel):
        wheel("torch 2.14.1", files=torch_files())
        wheel("torch-scatter 2.1.2+pt28cpu", files={"torch_scatter/_scatter_cpu.so": ""})
        assert found() == [
            ("unmet-requirement", "torch-scatter", True),
            ("not-built", "torch-scatter", False),
        ]

    @pytest.mark.parametrize(("version", "is_fault"), [("0.9", 1), ("0.10.2", 0), ("0.11", 1)])
    def test_a_plugin_that_only_an_extra_pins(self, wheel, version, is_fault):
        pins = ['jax-cuda13-plugin[with-cuda]==0.10.2; extra == "cuda"', 'scipy==1; extra == "ci"']
        wheel("jax 0.10.2", *pins)
        wheel("scipy 0.1")
        wheel(f"jax-cuda13-plugin {version}")
        assert found() == [("unmet-requirement", "jax", True)] * is_fault

    def test_the_two_halves_of_a_jax_plugin(self, wheel):
        wheel("jax-cuda13-plugin 0.10", "jax-cuda13-pjrt==0.10", files=extension("jax_cuda13"))
        wheel("jax-cuda13-pjrt 0.12", files={"jax_plugins/xla_cuda13/xla_cuda_plugin.so": ""})
        assert found() == [("unmet-requirement", "jax_cuda13", True)]

    @pytest.mark.parametrize(("version", "is_fault"), [("0.1", True), ("0.3", False)])
    def test_an_extension_is_tied_to_torch_and_not_to_another(self, wheel, version, is_fault):
        wheel("torch 2.14.1", files=torch_files())
        wheel("vllm 0.11", "torch==2.14.1", "xformers==0.2", files=extension("vllm"))
        wheel(f"xformers {version}", "torch", files=extension("xformers"))
        assert found() == [("unmet-requirement", "vllm", is_fault)]

    @pytest.mark.parametrize(("version", "is_fault"), [("2.9.1", True), ("2.31.0", False)])
    def test_a_library_further_down_may_be_newer_but_not_older(self, wheel, version, is_fault):
        wheel("torch 2.14.1", "Cuda_Toolkit[nccl]", files=torch_files())
        pins = ['nvidia-nccl-cu13==2.30.7.*; extra == "nccl"', 'nvidia-nccl-cu13<1; extra == "old"']
        wheel("cuda-toolkit 13.0", *pins)
        wheel(f"nvidia-nccl-cu13 {version}", files={NCCL: ""})
        assert found() == [("unmet-requirement", "torch", is_fault)]

    @pytest.mark.parametrize("package", ["torchvision", "torchaudio"])
    @pytest.mark.parametrize(("label", "is_fault"), [("cu126", True), ("cu132", False)])
    def test_a_companion_for_another_cuda(self, wheel, package, label, is_fault):
        wheel("torch 2.14.1", files=torch_files())
        files = extension(package) | {f"{package}/version.py": f"__version__ = '1+{label}'"}
        wheel(f"{package} 1", "torch==2.14.1", files=files)
        assert found() == [("unmet-requirement", package, True)] * is_fault
        assert (f"install {package} torch==2.14.1" in said()) == is_fault

    def test_what_is_no_fault(self, wheel):
        wheel(
            "torch 2.9.0a0+50eac81",
            'old<1; python_version < "3"',
            "triton @ file:///secret",
            files=torch_files(),
        )
        wheel("vllm 0.11", "torch==2.9.0", "legacy>=1", files=extension("vllm"))
        wheel("legacy 2004d")
        wheel("old 2", "vllm")
        wheel("unrelated 1", "old<1")
        assert found() == [("unmet-requirement", "torch", False)]
        assert "requires what is not installed: triton." in said()


class TestOverwriting:
    @pytest.mark.parametrize(
        ("version", "comes_last", "expected"),
        [
            *[("2.21.5", True, [True]), ("2.21.5", False, [])],
            *[("2.30.7", True, [False]), ("2.31.0", True, [False])],
        ],
    )
    def test_two_nccl_wheels(self, wheel, version, comes_last, expected):
        wheel("torch 2.14.1", "nvidia-nccl-cu13==2.30.7", files=torch_files())
        releases = ["nvidia-nccl-cu13 2.30.7", f"nvidia-nccl-cu12 {version}"]
        for size, release in enumerate(releases if comes_last else releases[::-1]):
            wheel(release, files={NCCL: "x" * size})
        assert found() == [("overwritten-library", "torch", is_fault) for is_fault in expected]
        assert not expected or "uninstall -y nvidia-nccl-cu12 nvidia-nccl-cu13" in said()
        assert not expected or "install nvidia-nccl-cu13==2.30.7`" in said()

    def test_an_older_nccl_serves_a_package_that_takes_any(self, wheel):
        wheel("nvidia-nccl-cu12 2.31.0", files={NCCL: "x"})
        wheel("xgboost 3.2", "nvidia-nccl-cu12", files=extension("xgboost"))
        wheel("nvidia-nccl-cu13 2.30.7", files={NCCL: "xx"})
        wheel("torch 2.14.1", "nvidia-nccl-cu13==2.30.7", files=torch_files())
        assert found() == [("overwritten-library", "xgboost", False)]
        assert "install nvidia-nccl-cu13==2.30.7`" in said()

    @pytest.mark.parametrize("gpu_comes_last", [True, False])
    @pytest.mark.parametrize(
        "names", [("onnxruntime", "onnxruntime-gpu"), ("tensorflow-cpu", "tensorflow")]
    )
    def test_a_gpu_build_may_overwrite_the_cpu_build(self, wheel, names, gpu_comes_last):
        package = min(names)
        for size, name in enumerate(names if gpu_comes_last else names[::-1]):
            files = {f"{package}/__init__.py": "", f"{package}/core.so": "module" * (size + 1)}
            wheel(f"{name} 1.0", files=files)
        assert found() == [("overwritten-library", package, not gpu_comes_last)]
        assert f"install {names[1]}==1.0`" in said()

    @pytest.mark.parametrize("names", [("", "-gpu"), ("-gpu", "")])
    def test_the_version_is_that_of_the_wheel_that_came_last(self, wheel, names):
        for version, name in enumerate(names, 1):
            files = {"onnxruntime/__init__.py": "", "onnxruntime/core.so": "module" * version}
            wheel(f"onnxruntime{name} {version}", files=files)
        wheel("a-guest 3", files={"onnxruntime/.libs/libguest.so": ""})
        assert version_of("onnxruntime") == "2"

    def test_two_builds_of_one_package(self, wheel):
        for size, name in enumerate(["cupy-cuda12x", "cupy-cuda13x"]):
            wheel(
                f"{name} 14.0",
                files={"cupy/__init__.py": "", "cupy/core.so": "module" * (size + 1)},
            )
        assert found() == [("overwritten-library", "cupy", True)]

    @pytest.mark.parametrize("name", ["torch", "~orch"])
    def test_what_an_upgrade_left_behind_is_no_rival(self, wheel, name):
        old = wheel(f"{name} 2.8", files=torch_files(**{"torch/_C.so": "the old module"}))
        os.utime(old, (0, 0))
        wheel("torch 2.14.1", files=torch_files(**{"torch/_C.so": "a module"}))
        wheel("torchvision 0.29", "torch==2.14.1", files=extension("torchvision"))
        assert found() == []

    def test_opencvs_two_wheels_are_no_fault(self, wheel):
        wheel("vllm 0.11", "opencv-python-headless", files=extension("vllm"))
        for size, name in enumerate(["opencv-python-headless", "opencv-python"]):
            wheel(f"{name} 4.12", files={"cv2/cv2.abi3.so": "x" * size})
        assert found() == [("overwritten-library", "vllm", False)]


class TestIdlePackages:
    @pytest.mark.parametrize(
        ("release", "library", "is_named"),
        [
            ("llama-cpp-python 0.3", "libggml-cpu.so", True),
            ("pywhispercpp 1.3", "libggml-5f1a.so", True),
            ("llama-cpp-python 0.3", "libggml-vulkan.so", False),
            ("faiss-cpu 1.12", "_swigfaiss.so", True),
            ("torchvision 0.29.1", "_C.so", True),
            ("torchaudio 2.11.0+cpu", "_C.so", False),
            ("scipy 1.17", "_C.so", False),
        ],
    )
    def test_a_cpu_build_of_what_has_gpu_builds(self, wheel, release, library, is_named):
        wheel("torch 2.14.1", files=torch_files())
        wheel(release, files={"package/__init__.py": "", f"package/{library}": ""})
        assert found() == [("not-built", release.split()[0], False)] * is_named
        with simulate(cuda=0):
            assert found() == []

    @pytest.mark.parametrize("library", ["libggml-cpu.so", "libggml-cuda.so"])
    def test_condas_llama_cpp_lies_outside_the_package(self, wheel, install, library):
        wheel("llama-cpp-python 0.3", files={"llama_cpp/__init__.py": ""})
        install({"conda-meta/history": "", "lib/libggml.so": "", f"lib/{library}": ""})
        assert found() == [("not-built", "llama-cpp-python", False)] * ("cpu" in library)

    def test_a_gpu_build_is_not_named(self, wheel):
        files = {"llama_cpp/__init__.py": "", "llama_cpp/libllama.so": cuda_library("sm_90")}
        wheel("llama-cpp-python 0.2", files=files)
        assert found() == []

    @needs.linux
    def test_triton_needs_a_compiler(self, wheel, monkeypatch):
        monkeypatch.setenv("PATH", "/nowhere")
        monkeypatch.delenv("CC", raising=False)
        wheel("triton 3.8")
        assert (found(), "C compiler" in said()) == ([("cannot-run", "triton", False)], True)
        monkeypatch.setenv("CC", sys.executable)
        lazyaccel.refresh()
        assert "C compiler" not in said()


class TestOddMetadata:
    @pytest.mark.parametrize("file", ["METADATA", "RECORD"])
    @pytest.mark.parametrize("kind", ["Latin-1", "NUL", pytest.param("FIFO", marks=needs.posix)])
    def test_it_is_a_note_that_names_the_package(self, wheel, machine, file, kind):
        wheel("torch 2.14.1", files=torch_files())
        wheel("torchvision 0.23.0", "torch==2.8.0", files=extension("torchvision"))
        path = wheel("kernels 1.0", "torch", files=extension("kernels")) / file
        if kind == "FIFO":
            path.unlink()
            os.mkfifo(path)
        else:
            line = {"Latin-1": b"Author: Andr\xe9\n", "NUL": b"lib\0.so,,\n"}[kind]
            path.write_bytes(line + path.read_bytes())
        assert [(f.code, f.package, f.is_fault) for f in findings() if f.backend is None] == [
            ("unmet-requirement", "torchvision", True),
            ("odd-metadata", "kernels", False),
        ]

    @pytest.mark.parametrize("line", ["pytz>dev", 'pytz; "zones" in extras'])
    def test_a_requirement_outside_the_standard(self, wheel, line):
        wheel("torch 2.14.1", line, "sympy>=2", files=torch_files())
        wheel("sympy 1")
        assert found() == [("unmet-requirement", "torch", True), ("odd-metadata", "torch", False)]

    def test_a_truncated_library_is_not_called_checked(self, wheel):
        files = extension("kernels")
        wheel("kernels 1", files={**files, "kernels/_C.so": files["kernels/_C.so"][:-9]})
        assert found() == [("unreadable-library", "kernels", False)]
        assert "kernels" not in summary(install_findings()).partition("Checked")[2]


@needs.linux
class TestLoading:
    """The libraries are real, and so is the loader."""

    @pytest.fixture
    def build(self, site):
        def compile_one(path, source, *linked, options=()):
            path, links = site / path, [site / each for each in linked]
            soname = f"-Wl,-soname,{path.name},--no-as-needed"
            return native.library(path, source, soname, *options, *links)

        return compile_one

    @pytest.fixture
    def small_torch(self, wheel, build):
        """A torch that finds NCCL in its wheel, as the real one does."""
        build(NCCL, "void ncclNew(void) {}")
        wheel("nvidia-nccl-cu13 2.30.7", files={NCCL: None})
        source = KERNELS + "void ncclNew(void); void _ZN3c103NewEv(void) { ncclNew(); }"
        library = "torch/lib/libtorch_cuda.so"
        build(library, source, NCCL, options=["-Wl,-rpath,$ORIGIN/../../nvidia/nccl/lib"])
        loading = "import ctypes; ctypes.CDLL(__path__[0] + '/lib/libtorch_cuda.so')"
        files = torch_files(**{"torch/__init__.py": loading, library: None})
        wheel("torch 2.14.1", "nvidia-nccl-cu13", files=files)
        return library

    def test_a_sound_torch(self, small_torch):
        assert (found(), run("-c", "import torch").returncode) == ([], 0)

    def test_no_code_of_a_sound_library_runs(self, wheel, build, tmp_path):
        source = f"""#include <stdio.h>
            {KERNELS}
            __attribute__((constructor)) void f(void) {{ fopen("{tmp_path}/ran", "w"); }}"""
        build("kernels/_C.so", source, build("gone/libgone.so.1", ""))
        files = {"kernels/__init__.py": "", "kernels/_C.so": None}
        wheel("kernels 1", "gone; extra == 'all'", files=files)
        assert found() == [("missing-library", "kernels", True)]
        wheel("gone 1", files={"gone/libgone.so.1": None})
        assert (found(), (tmp_path / "ran").exists()) == ([], False)

    def test_a_library_that_was_uninstalled(self, small_torch, site):
        (site / NCCL).unlink()
        assert "libnccl.so.2: cannot open" in run("-c", "import torch").stderr
        assert found() == [("missing-library", "torch", True)]
        assert "torch needs libnccl.so.2," in said()
        assert "--force-reinstall --no-deps nvidia-nccl-cu13==2.30.7`" in said()

    @pytest.mark.parametrize("size", [0, 2000])
    def test_a_library_that_was_cut_short(self, small_torch, site, size):
        os.truncate(site / NCCL, size)
        assert run("-c", "import torch").returncode
        assert found() == [("damaged-library", "torch", True)]
        assert "--force-reinstall --no-deps nvidia-nccl-cu13==2.30.7`" in said()

    def test_torchvision_for_cuda_beside_torch_for_the_cpu(self, wheel, build, site):
        gone = build("torch/lib/libc10_cuda.so", "")
        library = build("torchvision/_C.so", KERNELS, gone, options=[f"-Wl,-rpath,{gone.parent}"])
        gone.unlink()
        wheel("torch 2.14.1+cpu", files=torch_files(**{"torch/version.py": "cuda = None"}))
        files = {"torchvision/__init__.py": "", "torchvision/_C.so": None}
        wheel("torchvision 0.29.1", "torch==2.14.1", files=files)
        assert run("-c", f"import ctypes; ctypes.CDLL({str(library)!r})").returncode
        assert found() == [("missing-library", "torchvision", True)]
        assert "Install torch and torchvision together" in said()

    @pytest.mark.parametrize(
        ("name", "is_whole", "can"),
        [("engine", True, True), ("engine", False, False), ("jax_cuda13_plugin", True, False)],
    )
    def test_only_what_works_alone_is_said_to_use_the_gpu(self, wheel, build, name, is_whole, can):
        wheel("torch 2.14.1+cpu", files=torch_files(**{"torch/version.py": "cuda = None"}))
        build(f"{name}/_C.so", KERNELS, *[build("gone/libgone.so.1", "")] * (not is_whole))
        wheel(f"{name} 1", files={f"{name}/__init__.py": "", f"{name}/_C.so": None})
        (finding,) = (each for each in findings() if each.code == "not-built")
        assert (f"{name} can use it" in finding.problem, finding.is_fault) == (can, not can)

    @pytest.mark.parametrize("variable", ["LD_PRELOAD", "LD_LIBRARY_PATH"])
    @pytest.mark.parametrize("function", ["ncclOld", "ncclNew"])
    def test_a_variable_replaces_a_library(
        self, small_torch, build, monkeypatch, variable, function
    ):
        other = build("../other/libnccl.so.2", f"void {function}(void) {{}}")
        renamed = other.rename(other.with_name("custom.so")) if variable == "LD_PRELOAD" else None
        monkeypatch.setenv(variable, str(renamed or other.parent))
        fails = bool(run("-c", "import torch").returncode)
        assert fails == (function == "ncclOld")
        assert found() == [("replaced-library", "torch", fails)]
        assert said().startswith(variable)
        assert f"torch load {renamed or other} in place" in said()

    def test_a_package_that_loads_its_own_copy_first(self, small_torch, build, site, monkeypatch):
        monkeypatch.setenv("LD_LIBRARY_PATH", str(build("../other/libnccl.so.2", "").parent))
        source = site / "torch/__init__.py"
        source.write_text(f"import ctypes; ctypes.CDLL('{site / NCCL}')\n{source.read_text()}")
        assert (found(), run("-c", "import torch").returncode) == ([], 0)

    def test_a_preload_that_replaces_nothing(self, small_torch, build, monkeypatch):
        monkeypatch.setenv("LD_PRELOAD", str(build("../libtcmalloc.so.4", "")))
        assert found() == []

    @pytest.mark.parametrize("symbol", ["_ZN3c103NewEv", "_ZN3c103OldEv"])
    def test_an_extension_whose_metadata_takes_any_torch(self, small_torch, build, wheel, symbol):
        source = f"{KERNELS} void {symbol}(void); void f(void) {{ {symbol}(); }}"
        library = build("flash_attn_2_cuda.so", source, small_torch)
        wheel("flash-attn 2.8", "torch", files={"flash_attn/__init__.py": "", library.name: None})
        fails = run("-c", f"import torch, ctypes; ctypes.CDLL({str(library)!r})").returncode
        assert bool(fails) == ("Old" in symbol)
        assert found() == [("missing-symbol", "flash_attn", True)] * fails

    @pytest.mark.parametrize(
        ("library", "is_fault"),
        [("libavcodec.so.63", [False]), ("libnppig.so.98", [True]), ("libnvcuvid.so.1", [])],
    )
    def test_an_extension_may_go_without_a_library_of_the_system(
        self, small_torch, build, wheel, library, is_fault
    ):
        """vLLM brings torchcodec, and works without FFmpeg."""
        build("codec/core.so", KERNELS, small_torch, build(f"gone/{library}", ""))
        wheel("codec 1", files={"codec/__init__.py": "", "codec/core.so": None})
        assert found() == [("missing-library", "codec", each) for each in is_fault]

    def test_one_build_for_each_torch(self, small_torch, build, wheel):
        files = {"kernels/__init__.py": ""}
        for release, symbol in ((214, "_ZN3c103NewEv"), (215, "_ZN3c104NextEv")):
            source = f"{KERNELS} void {symbol}(void); void f(void) {{ {symbol}(); }}"
            build(f"kernels/_C_torch{release}.so", source, small_torch)
            files[f"kernels/_C_torch{release}.so"] = None
        wheel("kernels 1", "torch", files=files)
        assert found() == []

    def test_a_system_library_that_is_too_old(self, wheel, build, site):
        def cxx(version):
            (site / "map").write_text(f"{version} {{ global: f; }};")
            options = [f"-Wl,--version-script={site}/map"]
            return build("system/libcxx.so.6", "void f(void) {}", options=options)

        source = KERNELS + "void f(void); void g(void) { f(); }"
        build("kernels/_C.so", source, cxx("CXX_2"), options=[f"-Wl,-rpath,{site}/system"])
        cxx("CXX_1")
        wheel("kernels 1", files={"kernels/__init__.py": "", "kernels/_C.so": None})
        assert found() == [("missing-symbol", "kernels", True)]
        assert f"version CXX_2 of {site}/system/libcxx.so.6" in said()

    def test_a_library_that_is_opened_by_name(self, wheel, build, machine, install):
        source = KERNELS + 'const char *names[] = {"libcublas.so.98", "libnccl.so.2"};'
        build("engine.libs/libengine-1f.so.4", source)
        wheel("engine 4", files={"engine/__init__.py": "", "engine.libs/libengine-1f.so.4": None})
        for major, expected in ((99, "missing-library"), (98, "off-the-path")):
            path = f"nvidia/cu{major}/libcublas.so.{major}"
            build(path, "")
            wheel(f"nvidia-cublas-cu{major} 1", files={path: None})
            assert found() == [(expected, "engine", True)]
            assert "needs libcublas.so.98, " in said()
            assert major == 98 or "has libcublas.so.99, from another version" in said()

    @pytest.fixture
    def engine(self, wheel, build):
        """Install a package that opens cuBLAS by its bare name, beside cuBLAS's wheel."""
        build(CUBLAS, "")
        wheel("nvidia-cublas-cu98 1", files={CUBLAS: None})

        def add(name="engine", *requirements, first="", options=()):
            source = '#include <dlfcn.h>\nint f(void) { return !dlopen("libcublas.so.98", 2); }'
            build(f"{name}/providers.so", source + KERNELS, options=options)
            code = f"import ctypes\n{first}\nf = ctypes.CDLL(__path__[0] + '/providers.so').f"
            files = {f"{name}/__init__.py": code, f"{name}/providers.so": None}
            wheel(f"{name} 1", *requirements, files=files)
            return lambda: not run("-c", f"import {name}; exit({name}.f())").returncode

        return add

    def test_the_folder_that_is_named_cures(self, engine, monkeypatch):
        works = engine()
        assert (found(), works()) == ([("off-the-path", "engine", True)], False)
        monkeypatch.setenv("LD_LIBRARY_PATH", re.search("Add (.*) to LD_LIBRARY_PATH", said())[1])
        lazyaccel.refresh()
        assert (found(), works()) == ([], True)

    @pytest.mark.parametrize("how", ["by its path", "by its search path"])
    def test_a_package_that_finds_the_wheel_itself(self, engine, site, how):
        if how == "by its path":
            works = engine(first=f"ctypes.CDLL('{site / CUBLAS}')")
        else:
            works = engine(options=["-Wl,-rpath,/nowhere:$ORIGIN/../nvidia/cublas/lib"])
        assert (found(), works()) == ([], True)

    def test_a_package_that_knows_of_the_wheels_may_load_them_late(self, engine):
        engine("engine", "cuda-pathfinder; extra == 'cuda'")
        assert found() == []

    def test_so_may_one_whose_requirement_brings_the_wheel(self, engine, wheel):
        """As cudf does through libcudf."""
        wheel("libengine 1", "nvidia-cublas-cu98")
        engine("engine", "libengine")
        assert found() == []

    def test_a_package_with_a_call_that_loads_them(self, engine, install):
        engine("onnxruntime", "nvidia-cublas-cu98; extra == 'cuda'")
        install({"onnxruntime/capi/libonnxruntime_providers_cuda.so": elf({})})
        assert ("off-the-path", "onnxruntime", False) in found()
        assert "`onnxruntime.preload_dlls()`" in said()

    def test_the_rest_of_a_bundled_cudnn(self, wheel, build, site):
        front = build("engine/libcudnn-74a4c495.so.9.1.0", "")
        build("engine/_C.so", KERNELS, front, options=["-Wl,-rpath,$ORIGIN"])
        wheel("engine 1", files={"engine/__init__.py": "", "engine/_C.so": None})
        assert found() == [("missing-library", "engine", False)]
        build("nvidia/cudnn/lib/libcudnn_ops.so.9", "")
        wheel("nvidia-cudnn-cu12 9", files={"nvidia/cudnn/lib/libcudnn_ops.so.9": None})
        assert found() == [("off-the-path", "engine", False)]
        assert f"Add {site}/nvidia/cudnn/lib to" in said()

    def test_one_build_of_several_is_enough(self, wheel, build):
        files = {"bits/__init__.py": ""}
        for major in (97, 98):
            runtime = build(f"cu{major}/libcudart.so.{major}", "")
            build(f"bits/libbits_cuda{major}.so", KERNELS, runtime)
            files[f"bits/libbits_cuda{major}.so"] = None
        wheel("bits 1", "runtime; extra == 'cuda'", files=files)
        assert found() == [("missing-library", "bits", True)]
        wheel("runtime 97", files={"cu97/libcudart.so.97": None})
        assert found() == []

    def test_an_extension_is_left_alone_without_its_hardware(self, wheel, build, machine):
        build("kernels/_C.so", KERNELS, build("gone/libgone.so.1", ""))
        wheel("kernels 1", files={"kernels/__init__.py": "", "kernels/_C.so": None})
        with simulate(rocm=1):
            assert found() == []

    def test_an_add_on_whose_toolkit_is_off_the_path(self, wheel, build, monkeypatch, site):
        wheel("torch 2.14.1", files=torch_files())
        library = "torch_npu/lib/libtorch_npu.so"
        build(library, "", build("cann/lib64/libhccl.so", ""))
        wheel("torch-npu 2.14.1", "torch", files={"torch_npu/__init__.py": "", library: None})
        monkeypatch.setenv("ASCEND_HOME_PATH", f"{site}/cann")
        assert found() == [("missing-library", "torch_npu", True)]
        assert f"Add {site}/cann/lib64 to LD_LIBRARY_PATH" in said()

    @pytest.mark.slow
    def test_verify_explains_an_import_error(self, small_torch, site):
        (site / NCCL).unlink()
        done = cli("verify", "--package", "torch")
        text = " ".join(done.stdout.split())
        assert (done.returncode, "lazyaccel doctor" in text) == (1, False)
        assert "libnccl.so.2: cannot open" in text
        assert "torch needs libnccl.so.2, which neither" in text


def test_a_snapshot_carries_the_findings(wheel):
    wheel("torch 2.14.1", files=torch_files())
    wheel("torchvision 0.23.0", "torch==2.8.0", files=extension("torchvision"))
    before, snapshot = install_findings(), json.loads(json.dumps(take()))
    wheel("torchvision 0.23.0", "torch", files=extension("torchvision"))
    assert (len(before), install_findings()) == (1, [])
    with simulate(snapshot):
        assert before[0] in findings()
    snapshot["packages"]["installs"][0]["is_fault"] = "yes"
    with pytest.raises(ValueError, match="installs"), simulate(snapshot):
        pass


def real_findings(**env):
    report = json.loads(cli("doctor", "--json", env=env).stdout)
    return [each for each in report["findings"] if each["backend"] is None and each["package"]]


@pytest.mark.slow
def test_this_environment_is_sound():
    """In CI it has JAX and torch's CPU build."""
    assert [each for each in real_findings() if each["is_fault"]] == []


@pytest.mark.wheels
def test_the_real_cuda_wheels_are_sound_until_nccl_is_replaced(tmp_path, monkeypatch):
    monkeypatch.undo()
    assert Path(packages.folders("bitsandbytes")[0], "libbitsandbytes_cuda118.so").exists()
    with simulate(cuda=1):
        done = cli("doctor", env={"LAZYACCEL_DEBUG": 1})
        assert (done.stdout[:9], "_loader:loads" in done.stderr) == ("No fault.", False)
    old = native.library(tmp_path / "libnccl.so.2", "", "-Wl,-soname,libnccl.so.2")
    error = run("-c", "import torch", env={"LD_PRELOAD": old}).stderr
    assert "undefined symbol: nccl" in error
    (finding,) = real_findings(LD_PRELOAD=old)
    assert (finding["code"], finding["is_fault"]) == ("replaced-library", True)
    assert "for want of the symbol nccl" in finding["problem"]
    # torch loads this one by its path, ahead of the library that would search for it.
    old = native.library(tmp_path / "old/libnvJitLink.so.13", "", "-Wl,-soname,libnvJitLink.so.13")
    assert real_findings(LD_LIBRARY_PATH=old.parent) == []
