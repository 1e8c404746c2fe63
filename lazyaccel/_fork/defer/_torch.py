"""torch, on CUDA and ROCm. Its other questions, such as `is_available`, are made of these."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from ._runtime import Runtime, UnknownError, catch_up
from ._torch_in_child import ask_torch, require_a_gpu
from ._torch_properties import DeviceProperties

# These questions set up torch's own state too, without which its statistics are empty or fail.
_SET_UP = ("current_device", "get_device_properties", "current_device_index")
_STATISTICS = (
    *("memory_stats", "memory_stats_as_nested_dict", "host_memory_stats_as_nested_dict"),
    *("reset_peak_memory_stats", "reset_accumulated_memory_stats"),
    *("reset_peak_host_memory_stats", "reset_accumulated_host_memory_stats"),
)


def adapt(torch: Any) -> None:
    if not hasattr(getattr(torch, "_C", None), "_cuda_getDeviceCount"):  # It has no GPU code.
        return
    cuda, accelerator = torch.cuda, getattr(torch, "accelerator", None)
    runtime = Runtime("rocm") if torch.version.hip else Runtime("cuda", torch.version.cuda)

    def current_device() -> int:
        require_a_gpu(runtime)
        return runtime.current_device()

    def get_device_properties(device: object = None) -> DeviceProperties:
        require_a_gpu(runtime)
        index = cuda._get_device_index(device, optional=True)
        return DeviceProperties(torch, runtime.properties(index))

    def require_cuda_as_the_accelerator() -> None:
        chosen = getattr(torch._C, "_accelerator_getAccelerator", lambda: None)()
        if chosen != torch.device("cuda"):
            raise UnknownError

    def get_accelerator() -> object:
        require_cuda_as_the_accelerator()
        return torch.device("cuda" if runtime.count() else "cpu")

    def current_device_index() -> object:
        require_cuda_as_the_accelerator()
        return current_device()

    for package in (cuda, accelerator):
        for name in _STATISTICS:
            runtime.use(getattr(package, "memory", None), name, after=_SET_UP)

    class Generators(tuple[object, ...]):
        """Takes the place of the empty tuple that torch replaces when it sets up."""

        def __getitem__(self, index: Any) -> Any:
            return self._real()[index]

        def __iter__(self) -> Iterator[object]:
            yield from self._real()

        def __len__(self) -> int:
            return len(self._real())

        def _real(self) -> Any:
            catch_up(_SET_UP)
            return () if cuda.default_generators is self else cuda.default_generators

    if getattr(cuda, "default_generators", None) == ():
        cuda.default_generators = Generators()

    runtime.answer(torch._C, "_cuda_getDeviceCount", runtime.count)
    # Before the start torch counts with a management library, even where the runtime would fail.
    runtime.answer(cuda, "device_count", lambda: len(runtime.visible()), starts=False)
    runtime.answer(cuda, "current_device", current_device)
    runtime.answer(cuda, "get_device_properties", get_device_properties)
    runtime.answer(torch._C, "_get_accelerator", get_accelerator)
    runtime.answer(accelerator, "current_device_index", current_device_index)
    # The second starts nothing, but torch refuses to use CUDA in any child forked after it.
    for name in ("_show_config", "_cuda_getArchFlags"):
        runtime.answer(torch._C, name, partial(ask_torch, runtime, name))
