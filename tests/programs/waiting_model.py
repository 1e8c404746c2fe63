"""waiting_model.py [defer] [NAME...]: what programs do with a model that is on a GPU, as JSON.

Each runs in a forked child of its own, with support/copy_engine.c preloaded. Those in `WAITS` must
leave it forkable under defer(), and those in `PAYS` need the GPU.
"""

import copy
import ctypes
import gc
import io
import pickle
import sys
import threading
import warnings
import weakref
import zlib
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from unittest import mock

from prelude import forked, show

import lazyaccel

if "defer" in sys.argv:
    lazyaccel.defer()

import torch
import torch._dynamo  # Each optimizer would import it.
from torch import nn
from torch.utils.dlpack import to_dlpack

WAITS, PAYS = {}, {}
models, uploads = [], []


def waits(program):
    WAITS[program.__name__] = program


def pays(program):
    PAYS[program.__name__] = program


@ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t)
def record(address, size):
    uploads.append(f"{size} bytes, {zlib.crc32(ctypes.string_at(address, size)):x}")


def new_model():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3), nn.Conv2d(2, 2, 2))
    model[2].weight = model[0].weight
    model[0].weight.note = "an attribute of the program's own"
    models.append(model)
    return model


def described(value):
    if isinstance(value, torch.Tensor):
        facts = [type(value), value.device, value.dtype, value.stride(), value.requires_grad]
        if isinstance(value, nn.Parameter) and not value.is_inference():
            facts.append(value._version)
        return [*map(str, facts), vars(value), value.tolist()]
    if isinstance(value, nn.Module):
        return described(value.state_dict(keep_vars=True))
    if isinstance(value, dict):
        return described(list(value.items()))
    return [*map(described, value)] if isinstance(value, list | tuple) else str(value)


def attempt(call, *args):
    try:
        return call(*args)
    except (RuntimeError, TypeError) as error:
        return f"{type(error).__name__}: {str(error).splitlines()[0][:60]}"


@waits
def each_way_to_move():
    devices = ("cuda", "cuda:1", 0, torch.device("cuda", 1))
    for device in devices:
        new_model().to(device), new_model().cuda(device)
    new_model().to("cuda", torch.float16, non_blocking=False)
    return models, [each[0].weight.device for each in models]


@waits
def converting():
    """The GPU model's kernels convert nothing, so the plain program converts before it moves."""
    steps = (
        nn.Module.half,
        nn.Module.double,
        lambda model: model.to(torch.bfloat16),
        lambda model: model.to(memory_format=torch.channels_last),
    )
    if "defer" in sys.argv:
        return [step(new_model().cuda()) for step in steps]
    return [step(new_model()).cuda() for step in steps]


@waits
def moving_twice():
    model = new_model().cuda()
    buffer = model[1].running_mean
    return model.to("cuda:0").cuda(), buffer is model[1].running_mean


@waits
def identity():
    model = new_model()
    weight, buffer, optimizer = (
        model[0].weight,
        model[1].running_mean,
        torch.optim.SGD(model.parameters()),
    )
    model.cuda()
    held = optimizer.param_groups[0]["params"][0]
    return model, weight is held is model[2].weight, held, buffer


@waits
def freezing():
    model = new_model().cuda().eval().requires_grad_(False)
    model[2].bias.requires_grad = True
    model.zero_grad()
    model[0].weight.grad = None
    return model, attempt(model[1].num_batches_tracked.requires_grad_)


@waits
def what_shared_its_memory_before_does_not_follow():
    model = new_model()
    before, array = model.state_dict(), model[0].bias.detach().numpy()
    model.cuda()
    before["0.weight"].zero_()
    array[0] = 7
    return model, before


@waits
def printing():
    model = new_model().append(nn.Linear(50, 50).half())
    for each in model.state_dict().values():
        each.zero_()  # The width of the columns comes from a kernel.
    tensors = model.cuda().state_dict(keep_vars=True).values()
    return repr(model), [[repr(each), f"{each}"] for each in tensors]


@waits
def inference_mode():
    with torch.inference_mode():
        model = new_model().cuda()
    return model, new_model().cuda(), [each.is_leaf for each in model.parameters()]


@waits
def a_dropped_model():
    model = new_model().cuda()
    weight = weakref.ref(model[0].weight)
    del model, models[:]
    return weight() is None


@waits
def back_to_the_cpu():
    return new_model().cuda().cpu()


@waits
def loading():
    model = new_model().cuda()
    state, weights = model.state_dict(), new_model().state_dict()
    model.load_state_dict(weights)
    wrong = attempt(model.load_state_dict, {**state, "0.bias": torch.zeros(4)})
    return model, state, wrong


@waits
def sharing_data():
    model, other = new_model().cuda(), new_model()
    other[0].bias.data = model[0].bias
    model[2].bias.data = model[0].bias.data
    other[1].running_mean.data = model[0].bias.data
    with torch.no_grad():
        model[0].bias.copy_(torch.ones(3))
    return model, other, model[0].bias.detach()


@waits
def the_old_tensor_types():
    weight = new_model().cuda()[0].weight
    return [isinstance(weight, each.FloatTensor) for each in (torch, torch.cuda)]


@waits
def another_thread_asks():
    model = new_model().cuda()
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(lambda: [model[0].weight.device, model.eval().state_dict()]).result()


@waits
def every_optimizer():
    model, kinds = new_model().cuda()[0], vars(torch.optim).values()
    kinds = [each for each in kinds if getattr(each, "__base__", None) is torch.optim.Optimizer]
    optimizers = [each([model.weight]) for each in (*kinds, torch.optim.AdamW)]
    return [
        [each.state_dict()["param_groups"], [*map(list, each.state.values())]]
        for each in optimizers
    ]


@pays
def saving():
    file = io.BytesIO()
    torch.save([model := new_model().cuda(), model.state_dict()], file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pays
def pickling():
    return pickle.loads(pickle.dumps(new_model().cuda()))


@pays
def sending_to_another_process():
    message = bytes(ForkingPickler.dumps(new_model().cuda()[0].weight))
    return b"rebuild_cuda_tensor" in message


@pays
def copying():
    twin = copy.deepcopy(new_model().cuda())
    return twin, twin[0].weight is twin[2].weight


@pays
def copying_the_state():
    state = copy.deepcopy(new_model().cuda().state_dict())
    return state["0.weight"].data_ptr() == state["2.weight"].data_ptr()


@pays
def pointers():
    model = new_model().cuda()
    state = model.state_dict()
    pointers = [each.data_ptr() for each in (*model.parameters(), *state.values())]
    return [each - pointers[0] for each in pointers]


@pays
def the_allocators_figures():
    model = new_model().cuda()
    return torch.cuda.memory_allocated(), torch.cuda.memory_stats(), len(model)


@pays
def the_accelerators_figures():
    model = new_model().cuda()
    return torch.accelerator.max_memory_allocated(), len(model)


@pays
def any_start_moves_it():
    model = new_model().cuda()
    torch.empty(1, device="cuda")
    return len(uploads), type(model[0].weight) is nn.Parameter


@pays
def many_threads_at_once():
    model, barrier = new_model().cuda(), threading.Barrier(6)

    def use(tensor):
        barrier.wait()
        return tensor.view(-1).detach()

    with ThreadPoolExecutor(6) as pool:
        return list(pool.map(use, list(model.parameters())[:6]))


@pays
def the_first_use_is_in_inference_mode():
    model = new_model().cuda()
    with torch.inference_mode(), torch.device("meta"):
        model[0].weight.t()
    return model, model[0].weight.is_inference()


@pays
def an_input_on_the_cpu():
    return attempt(new_model().cuda()[0].weight.mul, torch.ones(3))


@pays
def a_new_parameter():
    return nn.Parameter(new_model().cuda()[0].weight)


@pays
def a_new_tensor():
    return torch.tensor(new_model().cuda()[0].weight)


@pays
def as_a_tensor():
    return torch.as_tensor(new_model().cuda()[0].weight, device="cpu")


@pays
def a_subclass():
    kind, model = type("Kind", (torch.Tensor,), {}), new_model().cuda()
    return torch.Tensor._make_subclass(kind, model[0].weight)


@pays
def dlpack():
    model = new_model().cuda()
    return torch.from_dlpack(to_dlpack(model[1].running_var))


@pays
def swapping():
    model, other = new_model().cuda(), nn.Parameter(torch.ones(3))
    torch.utils.swap_tensors(model[0].bias, other)
    return model, other


@pays
def a_scripted_model():
    script = getattr(torch.jit, "script", copy.deepcopy)  # torch 2.16 has none.
    return script(nn.Linear(2, 2).cuda())


@pays
def a_scripted_function():
    script = torch.jit.CompilationUnit("def turn(x):\n return x.t()\n")
    return script.turn(new_model().cuda()[0].weight)


@pays
def a_compiled_function():
    weight = new_model().cuda()[0].weight
    return torch.compile(lambda: weight.t(), backend="eager")()


@pays
def a_mapped_function():
    return torch.vmap(lambda row: row.unsqueeze(0))(new_model().cuda()[0].weight)


@pays
def a_gradient_through_a_custom_function():
    class Copy(torch.autograd.Function):
        forward = staticmethod(lambda _, tensor: tensor.clone())
        backward = staticmethod(lambda _, gradient: gradient)

    bias = new_model().cuda()[0].bias
    return torch.autograd.grad(Copy.apply(bias), bias, torch.ones(3).cuda())


@pays
def a_gradient_through_a_scripted_function():
    script = torch.jit.CompilationUnit("def twin(x):\n return x.clone()\n")
    bias = new_model().cuda()[0].bias
    script.twin(bias).backward(torch.ones(3).cuda())
    return bias.grad


@pays
def tracing():
    weight = new_model().cuda()[0].weight
    if not hasattr(torch.jit, "trace"):  # torch 2.16
        return weight.t()
    return torch.jit.trace(lambda tensors: tensors[0].t(), [[weight]])([torch.ones(1, 2)])


@pays
def profiling():
    model = new_model().cuda()
    with torch.autograd.profiler.profile(record_shapes=True):
        return torch.tensor(model[0].weight)


@pays
def moving_under_a_profiler():
    with torch.autograd.profiler.profile(record_shapes=True):
        return new_model().cuda()


@pays
def moving_under_autocast():
    model = new_model()
    with torch.autocast("cpu"):
        model[0](torch.ones(3))
        return model.cuda()


@pays
def changing_the_class():
    bias = new_model().cuda()[0].bias
    bias.__class__ = type("Kind", (nn.Parameter,), {})
    return bias


@pays
def another_library_chooses_the_gpu():
    bias = new_model().cuda()[0].bias.detach()
    (cudart,) = {each for each in Path("/proc/self/maps").read_text().split() if "cudart" in each}
    ctypes.CDLL(cudart).cudaSetDevice(1)
    return bias.cuda()


@pays
def a_payment_that_fails_halfway():
    model = nn.Linear(2, 2).cuda()
    models.append(nn.Embedding(9, 9).cuda())
    state, to = model.state_dict(), torch.Tensor.to

    def refuse_the_large(tensor, device):
        if tensor.shape == (9, 9):
            raise torch.cuda.OutOfMemoryError("no room")
        return to(tensor, device)

    with mock.patch.object(torch.Tensor, "to", refuse_the_large):
        attempt(torch.cuda.init)
    state["bias"].copy_(torch.ones(2))
    return model


@pays
def a_gpu_that_does_not_exist():
    return attempt(new_model().to, "cuda:2")


@pays
def an_overridden_apply():
    class Own(nn.Linear):
        def _apply(self, fn):
            return super()._apply(fn)

    return nn.Sequential(nn.Linear(2, 2), Own(2, 2)).cuda()


@pays
def a_parameter_of_another_class():
    model = new_model()
    model[3].bias = type("Kind", (nn.Parameter,), {})(torch.ones(2))
    return model.cuda()


@pays
def gradients():
    model = new_model()
    model[3].bias.grad = torch.ones(2)
    return model.cuda(), model[3].bias.grad


@pays
def too_large_for_the_host():
    with mock.patch("lazyaccel._defer._models.available_memory", return_value=200):
        return new_model().cuda()


@pays
def no_data():
    return attempt(nn.Linear(2, 2, device="meta").cuda)


@pays
def too_large_for_the_gpu():
    torch.cuda.set_per_process_memory_fraction(1e-4)
    return attempt(nn.Embedding(1 << 12, 1 << 10).cuda)


def outcome(program):
    torch.manual_seed(0)
    with warnings.catch_warnings(record=True) as warned:
        result = program()
    is_safe = not lazyaccel.fork_hazards()
    torch.cuda.init()
    messages = [str(each.message) for each in warned]
    return {"is_safe": is_safe, "uploads": uploads, "result": [described(result), messages]}


on_upload = ctypes.c_void_p.in_dll(ctypes.CDLL(None), "on_upload")
on_upload.value = ctypes.cast(record, ctypes.c_void_p).value
if "defer" in sys.argv:
    torch.cuda.get_device_name()  # One copy answers for all the children.
gc.freeze()
chosen = set(sys.argv[1:]) - {"defer"}
show(
    {
        group: {
            name: forked(lambda each=each: outcome(each), 200)
            for name, each in programs.items()
            if name in chosen or not chosen
        }
        for group, programs in (("waits", WAITS), ("pays", PAYS))
    }
)
