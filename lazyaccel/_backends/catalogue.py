"""What is known of each backend before its module is loaded, which spares most of them that cost.

The fork hook reads this module, so it imports nothing.
"""


class Vendor:
    """A backend's plain data. A plugin gives the same fields as attributes of its `Backend`."""

    def __init__(
        self,
        *,
        packages: dict[str, str | list[tuple[str, ...]]] | None = None,
        libraries: tuple[str, ...] = (),
        modules: tuple[str, ...] = (),
        renamed_by: str = "",
        sections: dict[str, str | None] | None = None,
        runtime: str = "",
    ) -> None:
        #: For each package, the ways in which it gains the backend. A way needs all its modules.
        self.packages = {
            package: [(ways,)] if isinstance(ways, str) else ways
            for package, ways in (packages or {}).items()
        }
        self.libraries, self.modules, self.renamed_by = libraries, modules, renamed_by
        self.sections, self.runtime = sections or {}, runtime


#: By priority. Each name is a module or folder here that defines BACKEND.
CATALOGUE = {
    "mtia": Vendor(packages={"torch": "mtia"}, modules=("torch",)),
    "cuda": Vendor(
        libraries=("libcuda", "nvcuda", "libnvidia-ml"),
        sections={".nv_fatb": "fatbin"},  # Windows keeps eight characters of a section's name.
        runtime="libcudart",
    ),
    "rocm": Vendor(
        # Wheels bundle copies under other suffixes. Windows has HIP alone.
        libraries=("libhsa-runtime64", "amdhip64"),
        sections={".hip_fat": "bundle"},
        runtime="libamdhip64",
    ),
    "xpu": Vendor(
        libraries=("libze_intel_gpu", "ze_intel_gpu"),
        sections={"__CLANG_OFFLOAD_BUNDLE__sycl-": None},
    ),
    "hpu": Vendor(
        packages={"torch": "habana_frameworks"},
        libraries=("libSynapse",),
        modules=("habana_frameworks",),
    ),
    "npu": Vendor(packages={"torch": "torch_npu"}, libraries=("libascendcl", "libascend_hal")),
    "neuron": Vendor(
        packages={"torch": "torch_neuronx", "jax": "libneuronxla"}, libraries=("libnrt",)
    ),
    "tpu": Vendor(
        packages={"torch": [("torch_tpu",), ("torch_xla", "libtpu")], "jax": "libtpu"},
        libraries=("libtpu",),
        renamed_by="TPU_LIBRARY_PATH",
    ),
    "mps": Vendor(
        libraries=("AGXMetal", "AppleParavirtGPUMetal"),
        modules=("torch", "mlx.core", "jax", "tensorflow"),
    ),
    "mlu": Vendor(packages={"torch": "torch_mlu"}, libraries=("libcndrv",), modules=("torch_mlu",)),
    "musa": Vendor(
        packages={"torch": "torch_musa"}, libraries=("libmusa.",), modules=("torch_musa",)
    ),
    "opencl": Vendor(
        libraries=(  # the loaders, and the drivers that can be loaded without one
            *("libOpenCL", "OpenCL", "libnvidia-opencl", "libamdocl", "libigdrcl", "libpocl"),
            *("libRusticlOpenCL", "libMesaOpenCL", "libintelocl"),
            *("libCLRendererGPU", "libcldcpuengine"),
        )
    ),
}

#: The same of each third party's backend, entered as it is loaded.
ADDED: dict[str, Vendor] = {}
