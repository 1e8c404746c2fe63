"""torch_calls.py [all] [defer]: what torch's calls about devices do after a question, as JSON.

Each runs in a forked child of its own, and is followed by a look at the state that it left. The
last item says whether the call left the process forkable.
"""

import ctypes
import inspect
import os
import re
import sys
import warnings
from unittest import mock

from prelude import forked, show

import lazyaccel

if "defer" in sys.argv:
    lazyaccel.defer()

import torch
from torch import accelerator, cuda
from torch.utils.checkpoint import checkpoint

STATE = torch.tensor([7, *[0] * 7, 8, *[0] * 7], dtype=torch.uint8)  # a seed and an offset
ARGUMENTS = {
    "device": 1,
    "peer_device": 0,
    "device_index": 1,
    "size": 512,
    "stream": None,
    "seed": 5,
    "new_state": STATE,
    "new_states": [STATE, STATE],
    "fraction": 0.5,
    "debug_mode": 1,
    "res": 0,
    "obj": STATE,
    "data_ptr": 0,
}
# They give what differs between any two runs, or need a computed result or an address.
LEFT_OUT = re.compile(
    r"utilization|temperature|power_draw|clock_rate|memory_usage|device_memory_used|"
    r"list_gpu_processes|caching_allocator_delete|_sleep|jiterator|tunableop|untuned"
)


def public_calls():
    memory, random = (getattr(accelerator, name, None) for name in ("memory", "random"))
    for module in (cuda, accelerator, memory, random):
        for name in getattr(module, "__all__", ()):
            value, label = getattr(module, name, None), f"{module.__name__}.{name}"
            is_repeat = module is memory and hasattr(accelerator, name)
            if not callable(value) or is_repeat or name.endswith(("Storage", "Tensor")):
                continue
            try:
                parameters = inspect.signature(value).parameters.values()
            except ValueError:
                parameters = []
            needed = [p.name for p in parameters if p.default is p.empty and p.kind < 2]
            yield label, value, [ARGUMENTS.get(each) for each in needed]
            if needed == ["device"]:
                yield f"{label}(0)", value, [0]


def native_calls():
    for name in vars(torch._C):
        if name.startswith(("_cuda_", "_accelerator_")):
            # Looked up late, as their callers do.
            def call(name=name):
                try:
                    return getattr(torch._C, name)()
                except TypeError:
                    return getattr(torch._C, name)(0)

            yield name, call, []


def seed_and_restore():
    torch.manual_seed(0)
    cuda.set_rng_state(STATE)


def restore_and_seed():
    cuda.set_rng_state(STATE, 1)
    cuda.manual_seed_all(3)
    cuda.set_rng_state(STATE, 0)
    cuda.manual_seed(4)


def seed_at_random():
    cuda.manual_seed_all(3)
    cuda.seed_all()
    found = cuda.initial_seed() != 3
    cuda.manual_seed_all(0)
    return found


def first_use_in_a_checkpoint():
    return checkpoint(
        lambda x: x.cuda(), torch.ones(1, requires_grad=True), use_reentrant=False
    ).device


def device_mesh():
    from torch.distributed import HashStore, init_device_mesh, init_process_group

    os.environ["LOCAL_RANK"] = "1"
    init_process_group("gloo", store=HashStore(), rank=0, world_size=1)
    init_device_mesh("cuda", (1,))


def without_the_caching_allocator():
    cuda.caching_allocator_enable(False)
    return torch._C._cuda_cudaCachingAllocator_is_enabled()


def context_of_the_first_device():
    cuda.set_device(0)
    cuda.init()
    return torch._C._cuda_hasPrimaryContext(0)


def the_drivers_own_calls():
    from cuda.bindings import driver

    calls = (driver.cuModuleGetLoadingMode(), driver.cuMemAddressReserve(1 << 21, 0, 0, 0))
    return [each[0].name for each in calls]


def after_cupy_chose_another_device():
    import cupy
    from cuda.bindings import driver

    cuda.set_device(0)
    cuda.manual_seed(5)
    cupy.cuda.Device(1).use()
    driver.cuDeviceGetCount()
    cuda.manual_seed(6)
    return cupy.cuda.Device().id


def the_last_memory_fraction():
    for fraction, device in ((0.5, 0), (0.25, 1), (0.75, 0), (0.5, 0)):
        cuda.set_per_process_memory_fraction(fraction, device)
    before = [cuda.get_per_process_memory_fraction(each) for each in (None, 1)]
    cuda.init()
    return before, [cuda.get_per_process_memory_fraction(each) for each in (None, 1)]


def a_wrong_memory_fraction():
    cuda.set_per_process_memory_fraction(0.5, 2)


def after_a_native_start():
    cuda.set_per_process_memory_fraction(0.5)
    ctypes.CDLL("libcuda.so.1").cuInit(0)
    os.environ["CUDA_VISIBLE_DEVICES"] = "1"  # too late
    return cuda.is_available(), cuda.device_count(), cuda.get_per_process_memory_fraction()


def over_a_replaced_runtime():
    runtime = mock.Mock(cudaMemGetInfo=mock.Mock(return_value=(3, 8)))
    with mock.patch.object(cuda, "cudart", return_value=runtime):
        found = [cuda.mem_get_info(0), runtime.cudaMemGetInfo.call_count]
    with mock.patch.object(torch._C, "_cuda_getDevice", return_value=5):
        return found, cuda.current_device()


def programs():
    for each in (
        *(seed_and_restore, restore_and_seed, seed_at_random, first_use_in_a_checkpoint),
        *(device_mesh, without_the_caching_allocator, context_of_the_first_device),
        *(the_drivers_own_calls, after_cupy_chose_another_device),
        *(the_last_memory_fraction, a_wrong_memory_fraction),
        *(after_a_native_start, over_a_replaced_runtime),
    ):
        yield each.__name__, each, []
    yield "generators", lambda: [each.device for each in cuda.default_generators], []
    yield "synchronize", lambda: [accelerator.synchronize(0), cuda.is_initialized()], []


def outcome(label, function, arguments):
    question()
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        try:
            result = repr(function(*arguments))
        except Exception as error:
            result = f"{type(error).__name__}: {error}"
    is_safe = lazyaccel.is_fork_safe()
    # A seed that nobody chose is random, and so is an address.
    seeds = [state[::8].tolist() for state in cuda.get_rng_state_all() if not state[1:8].any()]
    is_random = re.search(r"(initial_seed|get_rng_state(_all)?|getDefaultGenerator)$", label)
    result = re.sub(r"0x[0-9a-f]{6,}|\d{12,}", "N", "random" if is_random else result)
    return [result, [str(each.message) for each in warned], seeds, cuda.current_device(), is_safe]


question = cuda.get_device_name
if "defer" in sys.argv:
    question()
calls = [*programs(), *([*public_calls(), *native_calls()] if "all" in sys.argv else [])]
show(
    {
        label: forked(lambda each=(label, *rest): outcome(*each), 60)
        for label, *rest in calls
        if not LEFT_OUT.search(label)
    }
)
