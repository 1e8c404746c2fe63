"""The packages that `defer()` knows. Supporting another is a row here.

Every program under `defer()` loads this as it starts, so it imports next to nothing.
"""

from .._records import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Literal


class Function(Record):
    """A question. One that a version of its package lacks is passed over."""

    name: str
    #: A "lasting" answer holds until a mask or a setting changes, and an "idle" one while nobody
    #: uses a device. A "fresh" one is never kept. Nor is that of a "setting", a call which the copy
    #: only checks, and which each process repeats when it starts the runtime.
    kind: "Literal['lasting', 'idle', 'fresh', 'setting']" = "lasting"
    #: How the first copy calls it unasked, since another start of the driver can take seconds.
    ahead: "Literal['never', 'once', 'for each device', 'for the first device']" = "never"
    is_the_count: bool = False
    #: Its module, if that is not the row's.
    module: str = ""


class Row(Record):
    """Functions to take over as soon as `module` has been imported."""

    module: str
    questions: tuple[Function, ...] = ()
    #: Functions that cannot be deferred. Their caller is remembered if they start a runtime.
    starts: tuple[str, ...] = ()
    #: The runtimes that the questions may start, or none for any.
    backends: tuple[str, ...] = ("cuda", "rocm")
    #: The variables that change the answers, beside the backends' own.
    settings: tuple[str, ...] = ()

    def question_names(self) -> list[str]:
        """Each question's "module:attribute"."""
        return [f"{each.module or self.module}:{each.name}" for each in self.questions]


# torch.cuda's questions, which the modules that are modelled on it have too.
_TORCH_DEVICE = (
    Function("device_count", ahead="once"),
    Function("_lazy_init", ahead="once"),
    Function("get_device_properties", ahead="for each device"),
    Function("can_device_access_peer"),
    Function("current_device", "idle", ahead="once"),
    Function("is_current_stream_capturing", "idle", ahead="once"),
    Function("memory_stats_as_nested_dict", "idle", ahead="for each device"),
    Function("reset_peak_memory_stats", "idle", ahead="for each device"),
    Function("reset_accumulated_memory_stats", "idle"),
    Function("host_memory_stats_as_nested_dict", "idle"),
    Function("reset_peak_host_memory_stats", "idle"),
    Function("reset_accumulated_host_memory_stats", "idle"),
    Function("memory_snapshot", "idle"),
    Function("get_sync_debug_mode", "idle"),
    # It may switch to its device, and so make a context on a GPU that the program never uses.
    Function("get_per_process_memory_fraction", "idle", ahead="for the first device"),
    Function("mem_get_info", "fresh"),
    Function("set_per_process_memory_fraction", "setting"),
)


def _count(name: str, module: str = "") -> Function:
    return Function(name, ahead="once", is_the_count=True, module=module)


TABLE = (
    Row(
        "torch.cuda",
        (
            _count("_cuda_getDeviceCount", "torch._C"),
            Function("_get_accelerator", ahead="once", module="torch._C"),
            Function("_show_config", ahead="once", module="torch._C"),
            # This starts nothing, but torch refuses to use CUDA in a child forked after it.
            Function("_cuda_getArchFlags", ahead="once", module="torch._C"),
            *_TORCH_DEVICE,
        ),
    ),
    Row(
        "torch.xpu",
        (_count("_xpu_getDeviceCount", "torch._C"), *_TORCH_DEVICE),
        backends=("xpu",),
    ),
    Row(
        "torch_npu.npu",
        (_count("_npu_getDeviceCount", "torch_npu._C"), *_TORCH_DEVICE),
        backends=("npu",),
    ),
    Row(
        "torch.accelerator",
        (
            Function("_accelerator_getDeviceCapability", module="torch._C"),
            Function("memory_stats", "idle"),
            Function("reset_peak_memory_stats", "idle"),
            Function("reset_accumulated_memory_stats", "idle"),
            Function("get_memory_info", "fresh"),
        ),
        backends=(),
    ),
    Row("torch.autograd.graph", starts=("_engine_run_backward",), backends=()),
    Row("triton.backends.nvidia.driver", (Function("_cuda_driver_is_active"),), backends=("cuda",)),
    Row("triton.backends.amd.driver", backends=("rocm",)),
    Row(
        "cupy_backends.cuda.api.runtime",
        (
            _count("getDeviceCount"),
            Function("getDeviceProperties", ahead="for each device"),
            Function("driverGetVersion", ahead="once"),
            Function("runtimeGetVersion", ahead="once"),
            Function("deviceGetAttribute"),
            Function("deviceGetPCIBusId", ahead="for each device"),
            Function("deviceCanAccessPeer"),
            Function("getDevice", "idle", ahead="once"),
            Function("memGetInfo", "fresh"),
        ),
    ),
    Row("cutlass.base_dsl.runtime.cuda", (Function("get_compute_capability_major_minor"),)),
    Row("cuda.bindings.driver", backends=("cuda",)),
    Row("numba.cuda", (Function("is_available"),), backends=("cuda",)),
    # warp's questions run its init(), on which the rest of warp relies without checking.
    Row("warp._src.context", starts=("init",), backends=("cuda",)),
    Row("catboost.utils", (Function("get_gpu_device_count"),), backends=("cuda",)),
    Row(
        "ctranslate2",
        (Function("get_cuda_device_count", ahead="once"), Function("get_supported_compute_types")),
    ),
    Row("faiss", (Function("get_num_gpus"),)),
    Row("tensorflow.python.framework.config", (Function("list_physical_devices"),), backends=()),
    Row(
        "tensorflow.python.eager.context",
        starts=("Context._initialize_physical_devices",),
        backends=(),
    ),
    Row(
        "jax._src.xla_bridge",
        (
            Function("device_count", ahead="once"),
            Function("local_device_count", ahead="once"),
            Function("default_backend", ahead="once"),
            Function("process_count"),
            Function("process_index"),
        ),
        starts=("backends",),
        backends=(),
        settings=("XLA_FLAGS",),
    ),
)
