"""The packages that `defer()` knows. Supporting another is a row here."""

import re

from .._records import Record


class Row(Record):
    """Functions to take over as soon as `module` has been imported, separated by spaces.

    A name is an attribute of that module, or "module:attribute". One that a version lacks is passed
    over. The first copy also answers each `name()`, and each `name(i)` for every device.
    """

    module: str
    #: Questions whose answers hold until a mask or a setting changes.
    lasting: str = ""
    #: Questions whose answers hold only while nobody uses a device.
    idle: str = ""
    #: Questions that are asked anew each time.
    fresh: str = ""
    #: Which of them counts the devices.
    count: str = ""
    #: Functions that cannot be deferred. Their caller is remembered if they start a runtime.
    starts: str = ""
    #: A pattern for the functions that count on an earlier question to have started the runtime.
    needs_start: str = ""
    #: The "module:function" here that installs the row, if it takes code.
    adapter: str = ""
    #: The runtimes that the questions may start, or none for any.
    backends: tuple[str, ...] = ("cuda", "rocm")
    #: The variables that change the answers, beside the backends' own.
    settings: tuple[str, ...] = ()

    def question_names(self) -> list[str]:
        """Each question's "module:attribute"."""
        return list(self.names(f"{self.lasting} {self.idle} {self.fresh}"))

    def names(self, column: str) -> dict[str, str]:
        """Each full name in a column, with the "()" or "(i)" that follows it."""
        found = re.findall(r"([^\s(]+)(\(i?\))?", column)
        return {name if ":" in name else f"{self.module}:{name}": call for name, call in found}


def _torch_device(module: str, backends: tuple[str, ...], count: str, more: str = "") -> Row:
    """torch.cuda, and the modules that are modelled on it."""
    return Row(
        module,
        lasting=f"{count}() device_count() {more} _lazy_init() get_device_properties(i) "
        "can_device_access_peer",
        idle="current_device() is_current_stream_capturing() memory_stats_as_nested_dict(i) "
        "reset_peak_memory_stats(i)",
        fresh="mem_get_info",
        count=count,
        adapter="_torch:adapt_device_module",
        backends=backends,
    )


TABLE = (
    _torch_device(
        "torch.cuda",
        ("cuda", "rocm"),
        "torch._C:_cuda_getDeviceCount",
        # The last starts nothing, but torch refuses to use CUDA in a child forked after it.
        "torch._C:_get_accelerator() torch._C:_show_config() torch._C:_cuda_getArchFlags()",
    ),
    _torch_device("torch.xpu", ("xpu",), "torch._C:_xpu_getDeviceCount"),
    _torch_device("torch_npu.npu", ("npu",), "torch_npu._C:_npu_getDeviceCount"),
    Row(
        "torch.accelerator",
        idle="memory_stats",
        fresh="get_memory_info",
        adapter="_torch:adapt_accelerator",
        backends=(),
    ),
    Row("torch.autograd.graph", starts="_engine_run_backward", backends=()),
    Row(
        "triton.backends.nvidia.driver",
        lasting="_cuda_driver_is_active",
        adapter="_packages:adapt_triton_on_cuda",
        backends=("cuda",),
    ),
    Row("triton.backends.amd.driver", adapter="_packages:adapt_triton_on_rocm", backends=("rocm",)),
    Row(
        "cupy_backends.cuda.api.runtime",
        lasting="getDeviceCount() getDeviceProperties(i) driverGetVersion() runtimeGetVersion() "
        "deviceGetAttribute deviceGetPCIBusId(i) deviceCanAccessPeer",
        idle="getDevice()",
        fresh="memGetInfo",
        count="getDeviceCount",
    ),
    Row("cutlass.base_dsl.runtime.cuda", lasting="get_compute_capability_major_minor"),
    Row(
        "cuda.bindings.driver",
        needs_start=r"cu(?!DriverGetVersion|GetError|GetProcAddress|Logs)[A-Z]\w+",
        backends=("cuda",),
    ),
    Row("numba.cuda", lasting="is_available", backends=("cuda",)),
    # warp's questions run its init(), on which the rest of warp relies without checking.
    Row("warp._src.context", starts="init", backends=("cuda",)),
    Row("ctranslate2", lasting="get_cuda_device_count() get_supported_compute_types"),
    Row("faiss", lasting="get_num_gpus"),
    Row("tensorflow.python.framework.config", lasting="list_physical_devices", backends=()),
    Row(
        "tensorflow.python.eager.context",
        starts="Context._initialize_physical_devices",
        backends=(),
    ),
    Row(
        "jax._src.xla_bridge",
        lasting="device_count() local_device_count() default_backend() process_count process_index",
        starts="backends",
        adapter="_packages:adapt_jax",
        backends=(),
        settings=("XLA_FLAGS",),
    ),
)

#: The rows that `defer()` has turned on: the table's, and one for each of its arguments.
in_force: list[Row] = []
