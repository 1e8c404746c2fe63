"""What packages were built for, read from files that must never run."""

import sys

import pytest

import lazyaccel
from lazyaccel._host import files as host_files
from support import needs
from support.running import shown

TRAP = "raise SystemExit('this package was imported')"


def torch_version(cuda=None, hip=None, xpu=None):
    return (
        "from typing import Optional\n__version__ = '2.14.1'\n"
        f"cuda: Optional[str] = {cuda!r}\nhip: Optional[str] = {hip!r}\nxpu = {xpu!r}  # old\n"
    )


def tensorflow_info(text):
    return {"tensorflow/python/platform/build_info.py": f"build_info = {text}"}


def onnxruntime_info(name):
    return {
        "onnxruntime/capi/libonnxruntime_providers_cuda.so": "",
        "onnxruntime/capi/build_and_package_info.py": f"package_name = {name!r}",
    }


def built(package):
    found = [name for name in lazyaccel.backends() if lazyaccel.is_built(name, package)]
    return [name for name in found if name != "mps" or sys.platform != "darwin"]


@pytest.mark.parametrize(
    ("package", "files", "backends"),
    [
        ("torch", {"torch/version.py": torch_version()}, []),
        ("torch", {"torch/version.py": torch_version(cuda="13.0")}, ["cuda"]),
        ("torch", {"torch/version.py": torch_version(hip="7.0.1")}, ["rocm"]),
        ("torch", {"torch/version.py": torch_version(xpu="20250000")}, ["xpu"]),
        ("torch", {"torch/version.py": "cuda_extra = '1'\r\ncuda = None\r\n"}, []),
        ("torch", {"torch/lib/libtorch_cuda.so": ""}, ["cuda"]),
        ("torch", {"torch/version.py": torch_version(), "torch_npu/__init__.py": TRAP}, ["npu"]),
        ("torch", {"torch_tpu/__init__.py": TRAP}, ["tpu"]),
        ("torch", {"torch_xla/__init__.py": TRAP}, []),
        ("torch", {"torch_xla/__init__.py": TRAP, "libtpu/__init__.py": TRAP}, ["tpu"]),
        ("torch", {"torch_neuronx/__init__.py": TRAP}, ["neuron"]),
        ("onnxruntime", onnxruntime_info("onnxruntime"), []),  # over onnxruntime-gpu
        ("onnxruntime", onnxruntime_info("onnxruntime-gpu"), ["cuda"]),
        ("jax", {"jaxlib/gpu_solver.py": TRAP}, []),
        ("jax", {"jax_plugins/xla_cuda12/__init__.py": TRAP}, ["cuda"]),
        ("jax", {"jax_plugins/xla_rocm7/__init__.py": TRAP}, ["rocm"]),
        ("jax", {"libtpu/__init__.py": TRAP}, ["tpu"]),
        ("tensorflow", tensorflow_info("OrderedDict([('is_cuda_build', True)])"), ["cuda"]),
        (
            "tensorflow",
            tensorflow_info("{'is_cuda_build': False, 'is_rocm_build': True}"),
            ["rocm"],
        ),
        ("cupy", {"cupy_cuda12x-14.3.0.dist-info/METADATA": ""}, ["cuda"]),
        ("cupy", {"cupy_rocm_7_0-14.3.0.dist-info/METADATA": ""}, ["rocm"]),
        ("onnxruntime", {"onnxruntime/capi/libonnxruntime_providers_shared.so": ""}, []),
        ("onnxruntime", {"onnxruntime/capi/onnxruntime_providers_cuda.dll": ""}, ["cuda"]),
        ("paddle", {"paddle/version/__init__.py": "cuda_version     = 'False'"}, []),
        ("paddle", {"paddle/version/__init__.py": "cuda_version     = '12.6'"}, ["cuda"]),
        ("mlx", {"mlx_cpu-0.32.5.dist-info/METADATA": ""}, []),
        ("mlx", {"mlx_cuda_13-0.32.5.dist-info/METADATA": ""}, ["cuda"]),
        ("cuda-python", {"cuda/pathfinder/__init__.py": TRAP}, []),
        ("cuda-python", {"cuda/bindings/__init__.py": TRAP}, ["cuda"]),
        ("pyopencl", {}, ["opencl"]),
    ],
    ids=lambda value: " ".join(value) if not isinstance(value, str) else value,
)
def test_each_packages_files(install, package, files, backends):
    install({f"{package.removesuffix('-python')}/__init__.py": TRAP, **files})
    assert built(package) == backends


def test_the_real_cpu_wheel_of_torch(torch):
    ours, theirs = shown(
        """
        import lazyaccel
        ours = lazyaccel.is_built("cuda", "torch")
        assert "torch" not in sys.modules
        import torch
        show([ours, torch.backends.cuda.is_built()])
        """
    )
    assert ours == theirs


def test_the_copy_that_import_would_find_wins(install, monkeypatch):
    site = install(
        {
            "torch/__init__.py": TRAP,
            "torch/version.py": torch_version(cuda="13.0"),
            "first/torch/__init__.py": TRAP,
            "first/torch/version.py": torch_version(hip="7.0"),
            "data/torch/weights.bin": "",
        }
    )
    monkeypatch.syspath_prepend(site / "data")
    assert built("torch") == ["cuda"]
    monkeypatch.syspath_prepend(site / "first")
    lazyaccel.refresh()
    assert built("torch") == ["rocm"]


def test_an_editable_install_is_found_through_its_finder(install):
    site = install({"src/cupy/__init__.py": TRAP})
    assert shown(
        f"""
        import importlib.util, lazyaccel
        class Finder:
            def find_spec(name, path, target=None):
                if name == "cupy":
                    file = {str(site / "src/cupy/__init__.py")!r}
                    return importlib.util.spec_from_file_location(name, file)
        sys.meta_path.append(Finder)
        show(lazyaccel.is_built("cuda", "cupy"))
        """
    )


def test_a_data_folder_is_no_package(install):
    install({"cupy/notes.txt": ""})
    assert built("cupy") == []


def test_a_blocked_package_is_not_built(install, monkeypatch):
    install({"cupy/__init__.py": TRAP})
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert built("cupy") == []


def test_a_package_that_cannot_be_read_points_to_among():
    with pytest.raises(ValueError, match=r"'vllm'.*torch.*among"):
        lazyaccel.is_built("cuda", "vllm")


@pytest.mark.parametrize("error", [ImportError, RuntimeError])
def test_a_finder_that_blocks_a_package(install, monkeypatch, error):
    class Blocker:
        def find_spec(name, path, target=None):
            if name == "cupy":
                raise error(name)

    install({"cupy/__init__.py": TRAP})
    monkeypatch.setattr(sys, "meta_path", [Blocker, *sys.meta_path])
    assert built("cupy") == []


def test_a_placeholder_in_sys_modules(monkeypatch):
    monkeypatch.setitem(sys.modules, "paddle", object())
    assert built("paddle") == []


def test_jax_mps(install):
    install({"jax/__init__.py": TRAP, "jax_plugins/mps/__init__.py": TRAP})
    assert lazyaccel.builds("jax") == (lazyaccel.Build("jax", "mps"),)


@pytest.mark.parametrize(
    ("version", "macos"), [("2.5.1", None), ("2.8.0", "13.0"), ("2.11.0", "14.0")]
)
def test_torch_for_a_mac_gives_the_macos_that_it_needs(install, monkeypatch, version, macos):
    """pytorch#164943"""
    monkeypatch.setattr("lazyaccel._host.packages.is_apple_silicon", lambda: True)
    install({"torch/__init__.py": TRAP, "torch/version.py": f"__version__ = {version!r}"})
    assert lazyaccel.builds("torch") == (lazyaccel.Build("torch", "mps", macos),)


@needs.linux
def test_tensorflow_without_its_cuda_libraries(machine, install, monkeypatch):
    """tensorflow#63362"""
    read = host_files.read_real
    monkeypatch.setattr(  # This machine's own cuDNN, if it has one, must not count.
        host_files, "read_real", lambda path, *more: "" if "ld.so" in path else read(path, *more)
    )
    machine.nvidia(1)
    files = {"tensorflow/__init__.py": TRAP, **tensorflow_info("{'is_cuda_build': True}")}
    site = install({**files, "nvidia/__init__.py": TRAP, "elsewhere/libcudnn.so.9": ""})
    with pytest.raises(lazyaccel.NoAcceleratorError, match=r"tensorflow\[and-cuda\]"):
        lazyaccel.current(package="tensorflow", required=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(site / "elsewhere"))
    lazyaccel.refresh()
    assert lazyaccel.current(package="tensorflow") == "cuda"
    monkeypatch.delenv("LD_LIBRARY_PATH")
    install({"nvidia/cudnn/lib/libcudnn.so.9": ""})
    assert lazyaccel.current(package="tensorflow") == "cuda"
