"""Keeps a torch model that is moved to a GPU in host memory, until its process needs the GPU.

    model.to("cuda")    Each tensor object gets a subclass and an empty body. Its own body, the
          |             `host`, is set aside, and forked workers share that memory.
       waiting          The subclass answers the calls in `_answers()` from the host. Any other
          |             call pays the debt first, and so does C++ code that touches the empty body.
        pay()           Each host moves to its GPU, and each object gets back its body and class.

The objects stay the same throughout, so tied weights stay tied and an optimizer keeps its own.
"""

import sys
import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from inspect import getattr_static
from math import inf
from operator import attrgetter
from pkgutil import resolve_name
from threading import RLock
from types import ModuleType
from typing import Any

from .._host.forks import after_fork
from .._host.memory import available_memory
from . import starts
from ._intercept import Interception, can_intercept

# What is the same of a tensor on any device.
_METADATA = """shape dtype ndim layout itemsize nbytes requires_grad grad grad_fn is_leaf _version
    retains_grad is_sparse is_quantized is_nested is_meta is_mps is_xpu size dim ndimension numel
    nelement element_size stride storage_offset is_contiguous is_floating_point is_complex __len__
"""
# The casts that round alike on every device.
_CASTS = ("half", "bfloat16", "float", "double")
# These never ask the subclass. They go by a tensor's exact class, or keep hold of its body.
_MUST_PAY = """nn.Parameter.__new__ Tensor._make_subclass jit._recursive.create_script_module
    jit.trace utils.swap_tensors"""
_PROFILER = "autograd.profiler._enable_profiler"  # It keeps hold of every body that it sees.
_USABLE = 0.9  # the part of a GPU's free memory in which weights are sure to fit
_STEP = 1 << 24  # The host's memory is read again whenever this many more bytes wait.


@dataclass
class _Block:
    """One allocation on a GPU. A tensor shares it with its `detach()` and its `data`."""

    device: Any
    size: int
    held: Counter[object]  # the bytes of all blocks, by device
    moved: Any = None

    def __post_init__(self) -> None:
        self.held[self.device] += self.size

    def __del__(self) -> None:
        self.held[self.device] -= self.size


@dataclass
class _Debt:
    tensor: "weakref.ref[Any]"
    host: Any
    block: _Block


torch: Any = None
_cuda: Any = None  # defer()'s adapter of torch.cuda
_lock = RLock()
_is_paying = False
_debts: dict[int, _Debt] = {}  # by the id of the waiting tensor, in the order of the moves
_held: Counter[object] = Counter()
_undo: list[Callable[[], object]] = []  # removes the guards


def install(cuda: Any) -> None:
    """Take over the moves of modules, until the runtime starts."""
    global torch, _cuda
    torch, _cuda = sys.modules["torch"], cuda
    module = sys.modules["torch.nn.modules.module"].Module
    if hasattr(torch._C, "_set_throw_on_mutable_data_ptr") and can_intercept(module._apply):
        apply = Interception(module, "_apply")
        apply.begin(partial(_apply, apply.original))
        cuda.package.on_end.append(apply.end)
        cuda.holds_memory = lambda: bool(_debts)
        starts.after.append(lambda _: pay() if torch.cuda._initialized is True else None)


def _apply(original: Callable[..., Any], module: Any, fn: Any, *args: Any, **kwargs: Any) -> Any:
    """`Module._apply` gives each tensor to `fn`, and then sets its `data` or replaces it."""

    def move(tensor: Any) -> Any:
        with _moving_mode()():
            return fn(tensor)

    is_a_move = getattr(fn, "__qualname__", "").startswith(("Module.to.", "Module.cuda."))
    can_wait = is_a_move and _is_ordinary(module) and _cuda.package.can_defer()
    return original(module, move if can_wait else fn, *args, **kwargs)


@cache
def _moving_mode() -> Any:
    """Under this mode, a CPU tensor's `to()` and `cuda()` give a waiting tensor."""

    def handle(_: Any, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_a_move = function in (torch.Tensor.to, torch.Tensor.cuda)
        result = _answer(function, args, kwargs or {}) if is_a_move else NotImplemented
        return function(*args, **kwargs or {}) if result is NotImplemented else result

    return type("Moving", (torch.overrides.TorchFunctionMode,), {"__torch_function__": handle})


def _is_ordinary(model: Any) -> bool:
    return not (
        torch.__future__.get_swap_module_params_on_conversion()
        or torch.__future__.get_overwrite_module_params_on_conversion()
        or any(type(each)._apply is not torch.nn.Module._apply for each in model.modules())
        or any(isinstance(each, getattr(torch.jit, "ScriptModule", ())) for each in model.modules())
    )


def _is_in_host_memory(tensor: Any) -> bool:
    if debt := _debts.get(id(tensor)):
        return debt.block.moved is None  # A payment may have failed after it moved an alias.
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    is_dense = is_plain and tensor.layout is torch.strided and not tensor.is_nested
    return is_dense and tensor.is_cpu and not tensor.is_quantized


def _has_room(device: Any, size: int) -> bool:
    """Whether the GPU can take this too, and the host would have as much left as it keeps."""
    if not _debts:
        _forget_the_room()
    total = _held.total() + size
    fits = _held[device] + size <= _room_on_gpu(device.index)
    return fits and total + size <= _room_on_host(total // _STEP)


@cache
def _room_on_gpu(index: int) -> float:
    cuda = torch.cuda
    _cuda.set_up()
    if index >= cuda.device_count():
        return -1
    try:
        free = _cuda.free_memory(index)
        if hasattr(cuda, "get_per_process_memory_fraction"):
            whole = cuda.get_device_properties(index).total_memory
            free = min(free, whole * cuda.get_per_process_memory_fraction(index))
        elif _cuda.package.settings_made:
            return -1  # An older torch does not tell the limit that was set.
    except RuntimeError:  # The real move will say what is wrong with the GPU.
        return -1
    return _USABLE * free if _cuda.package.can_defer() else -1  # Asking may have started it.


@lru_cache(1)
def _room_on_host(step: int) -> float:
    spare = available_memory()
    return inf if spare is None else spare


def _forget_the_room() -> None:
    _room_on_gpu.cache_clear()
    _room_on_host.cache_clear()


# Waiting, and its end


def _wait(tensor: Any, block: _Block) -> Any:
    """Set a tensor's body aside if it still has it, and give it an empty one of the same shape."""
    key, host = id(tensor), _host(tensor)
    plain: Any = type(host)
    with torch.inference_mode(host.is_inference()):
        empty = torch.empty_strided(host.shape, host.stride(), dtype=host.dtype, device="meta")
        other = plain._make_subclass(
            _waiting(plain),
            empty,
            host.requires_grad,
            dispatch_device=True,
            device_for_backend_keys=block.device,  # for isinstance(x, torch.cuda.FloatTensor)
        )
    torch._C._set_throw_on_mutable_data_ptr(other)  # An error is better than a null pointer.
    if key not in _debts:
        _add_guards()
        _debts[key] = _Debt(weakref.ref(tensor, partial(_debts.pop, key)), other, block)
    _debts[key].block = block
    _set_class(tensor, _waiting(plain))
    torch._C._swap_tensor_impl(tensor, other)
    _set_class(other, plain)
    return tensor


def _set_class(tensor: Any, kind: type) -> None:
    object.__setattr__(tensor, "__class__", kind)  # This goes past the guard.


def _release(tensor: Any, data: Any) -> None:
    """Give a waiting tensor back its body, with new data."""
    other = _debts[id(tensor)].host
    plain: Any = type(other)
    other.data = data
    torch._C._swap_tensor_impl(tensor, other)
    _set_class(tensor, plain)
    _set_class(other, _waiting(plain))
    del _debts[id(tensor)]
    other._stands_for = tensor  # The C++ call that made us pay may still hold the empty body.
    if other._use_count() > 1 and other.requires_grad:
        other.register_hook(tensor.backward)


def pay() -> None:
    """Move whatever waits. What cannot be moved goes on waiting, and its next use tries again."""
    global _is_paying
    if _debts:
        torch.cuda._lazy_init()  # Not under the lock, for which another thread's start may wait.
    native = torch._C  # The caller's modes are not meant for these moves.
    with _lock, native.DisableTorchFunction(), native._DisableTorchDispatch():
        if _is_paying:  # torch sets itself up once more from C++, inside the first move.
            return
        try:
            _is_paying = True
            for key in list(_debts):
                if (debt := _debts.get(key)) and (tensor := debt.tensor()) is not None:
                    with native._DisableFuncTorch(), torch.inference_mode(debt.host.is_inference()):
                        if debt.block.moved is None:
                            debt.block.moved = debt.host.data.to(debt.block.device)
                        _release(tensor, debt.block.moved)
            while _undo:
                _undo.pop()()
        finally:
            _is_paying = False


def _pay_and_call(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    def real(argument: Any) -> Any:
        if isinstance(argument, dict):  # deepcopy's memo must stay the same object.
            return argument
        return torch.utils._pytree.tree_map_only(
            torch.Tensor, lambda each: vars(each).get("_stands_for", each), argument
        )

    pay()
    return function(*map(real, args), **{name: real(each) for name, each in kwargs.items()})


def _call(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    result = _answer(function, args, kwargs)
    return _pay_and_call(function, args, kwargs) if result is NotImplemented else result


@cache
def _waiting(plain: Any) -> Any:
    """The subclass of Tensor or Parameter that a waiting one has."""

    def hook(
        handler: Any, _: Any, call: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return handler(call, args, kwargs or {})

    members = {
        "__module__": plain.__module__,
        "__new__": lambda _, *args, **kwargs: plain(*args, **kwargs),
        "__torch_function__": classmethod(partial(hook, _call)),
        "__torch_dispatch__": classmethod(partial(hook, _pay_and_call)),
        "__format__": _format,
        "as_subclass": lambda *args, **kwargs: _pay_and_call(plain.as_subclass, args, kwargs),
    }
    waiting = type(plain)(plain.__name__, (plain,), members)
    share = torch.multiprocessing.reductions
    pickler = sys.modules["multiprocessing.reduction"].ForkingPickler
    pickler.register(waiting, lambda self: _pay_and_call(share.reduce_tensor, (self,), {}))
    return waiting


def _add_guards() -> None:
    """Until the debt is paid, take over what would reach a waiting tensor without asking it."""

    def pay_first(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _debts and any(map(_holds_a_debt, torch.utils._pytree.tree_leaves((args, kwargs)))):
            pay()
        return original(*args, **kwargs)

    def pay_always(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        pay()
        return original(*args, **kwargs)

    def call_custom(kind: type, /, *args: Any, **kwargs: Any) -> Any:
        if _debts.keys() & map(id, args):  # Its graph would lead to the empty body.
            pay()
        return apply.__get__(None, kind)(*args, **kwargs)

    def set_attribute(self: Any, name: str, value: Any) -> Any:
        if name == "data" and id(value) in _debts:  # torch would ask only the class of `self`.
            return _call(torch.Tensor.data.__set__, (self, value), {})
        if name == "__class__" and id(self) in _debts:
            pay()
        return super(torch.Tensor, self).__setattr__(name, value)

    if _undo:
        return
    torch.Tensor.__setattr__ = set_attribute
    _undo.append(partial(delattr, torch.Tensor, "__setattr__"))
    custom = torch.autograd.Function
    apply, custom.apply = getattr_static(custom, "apply"), classmethod(call_custom)
    _undo.append(partial(setattr, custom, "apply", apply))
    for path in (*_MUST_PAY.split(), _PROFILER):
        owner, _, name = f"torch.{path}".rpartition(".")
        with suppress(AttributeError):  # torch is giving up TorchScript.
            _guard(resolve_name(owner), name, pay_always if path == _PROFILER else pay_first)
    for module in list(sys.modules.values()):  # Programs import this native function by name.
        if issubclass(type(module), ModuleType):
            names = object.__getattribute__(module, "__dict__")  # vars() would load a lazy module.
            if names.get("to_dlpack") is torch._C._to_dlpack:
                _guard(module, "to_dlpack", pay_first)


def _guard(owner: object, name: str, handler: Callable[..., Any]) -> None:
    guard = Interception(owner, name)
    guard.begin(partial(handler, guard.original))
    # torch.compile knows this function as whatever stands here when it is first imported.
    if name != "_make_subclass" or "torch._dynamo" in sys.modules:
        _undo.append(guard.end)


def _holds_a_debt(value: Any) -> bool:
    if isinstance(value, torch.nn.Module):
        return any(map(_holds_a_debt, (*value.parameters(), *value.buffers())))
    return id(value) in _debts


@after_fork
def _reset_after_fork() -> None:
    global _lock, _is_paying
    _lock, _is_paying = RLock(), False
    _forget_the_room()  # A worker may be given other GPUs.


# What needs no GPU. Each answer is NotImplemented where the debt must be paid after all.


def _answer(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    native, answer = torch._C, _answers().get(function)
    is_watched = (
        native._len_torch_dispatch_stack()
        or native._are_functorch_transforms_active()
        or native._is_tracing()
        or torch.autograd._profiler_enabled()
    )
    if not answer or is_watched or any(map(torch.is_tensor, kwargs.values())):
        return NotImplemented
    with _lock, native.DisableTorchFunction():
        can_answer = all(map(_is_in_host_memory, filter(torch.is_tensor, args)))
        return answer(*args, **kwargs) if can_answer else NotImplemented


@cache
def _answers() -> dict[object, Callable[..., Any]]:
    """By the function that torch names when it asks the subclass."""
    tensor = torch.Tensor
    metadata = [getattr(tensor, name) for name in _METADATA.split()]
    metadata = [each if callable(each) else each.__get__ for each in metadata]
    metadata += (torch.is_complex, torch.is_floating_point, torch._has_compatible_shallow_copy_type)
    return {
        **{each: partial(_from_host, each) for each in metadata},
        **{getattr(tensor, name): partial(_to, dtype=getattr(torch, name)) for name in _CASTS},
        tensor.device.__get__: _device,
        tensor.get_device: lambda self: _device(self).index,
        tensor.is_cuda.__get__: lambda self: True,
        tensor.is_cpu.__get__: lambda self: False,
        tensor.to: _to,
        tensor.cpu: partial(_to, device="cpu"),
        tensor.cuda: _to_cuda,
        tensor.detach: partial(_alias, tensor.detach),
        tensor.data.__get__: partial(_alias, tensor.data.__get__),
        tensor.data.__set__: _set_data,
        tensor.requires_grad_: partial(_change, tensor.requires_grad_),
        tensor.requires_grad.__set__: partial(_change, tensor.requires_grad.__set__),
        tensor.grad.__set__: lambda self, value: None if value is None else NotImplemented,
        tensor.copy_: _copy,
        torch.full_like: _full_like,
        tensor.__repr__: _repr,
    }


def _host(tensor: Any) -> Any:
    return _debts[id(tensor)].host if id(tensor) in _debts else tensor


def _device(tensor: Any) -> Any:
    return _debts[id(tensor)].block.device if id(tensor) in _debts else tensor.device


def _from_host(function: Any, *args: Any, **kwargs: Any) -> Any:
    return function(*map(_host, args), **kwargs)


def _alias(function: Any, self: Any) -> Any:
    return _wait(function(_host(self)), _debts[id(self)].block)


def _is_only_a_copy(dtype: Any, *tensors: Any) -> bool:
    """Whether copying these tensors to a dtype computes nothing, and leaves nothing to autograd."""
    dtypes = {dtype, *(each.dtype for each in tensors)}
    is_recorded = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
    return not is_recorded and (len(dtypes) == 1 or dtypes <= {*attrgetter(*_CASTS)(torch)})


def _to(self: Any, *args: Any, **kwargs: Any) -> Any:
    if "copy" in kwargs or len(args) > 3 or any(map(torch.is_tensor, args)):
        return NotImplemented
    try:
        device, dtype, is_async, layout = torch._C._nn._parse_to(*args, **kwargs)
    except RuntimeError:  # It takes no `copy`.
        return NotImplemented
    host, now = _host(self), _device(self)
    device, dtype = device or now, dtype or host.dtype
    if device.type == "cuda" and device.index is None:
        if not _cuda.package.can_defer():  # Another library may have chosen the current GPU.
            return NotImplemented
        device = torch.device("cuda", 0)
    if (device, dtype, layout) == (now, host.dtype, None):
        return self
    is_pinned = is_async and device.type == "cpu"
    if "cuda" not in (now.type, device.type) or is_pinned or not _is_only_a_copy(dtype, host):
        return NotImplemented
    # Like a real move, it copies: what shares the old memory must not change with the new.
    convert = partial(host.to, dtype, memory_format=layout, copy=device != now)
    size = host.numel() * dtype.itemsize
    if device.type == "cuda" and _has_room(device, size):
        result = convert()
        return self if result is host else _wait(result, _Block(device, size, _held))
    return convert() if device.type == "cpu" else NotImplemented


def _to_cuda(self: Any, device: Any = None, non_blocking: bool = False, **kwargs: Any) -> Any:
    device = torch.device("cuda" if device is None else device)
    return _to(self, device, **kwargs) if device.type == "cuda" else NotImplemented


def _set_data(self: Any, value: Any) -> Any:
    host = _host(self)
    if not torch.is_tensor(value) or host._use_count() > 1 or host.grad is not None:
        return NotImplemented  # A graph, a view or a gradient is attached to it.
    if id(value) not in _debts:
        return _release(self, value)
    try:
        torch._C._swap_tensor_impl(self, self)
    except RuntimeError:  # C++ code has a weak reference to its body, as autocast's cache does.
        return NotImplemented
    host.data = _host(value)
    _wait(self, _debts[id(value)].block)
    return None


def _change(function: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    function(_host(self), *args, **kwargs)
    return _wait(self, _debts[id(self)].block)


def _copy(self: Any, source: Any, non_blocking: bool = False) -> Any:
    if not torch.is_tensor(source) or not _is_only_a_copy(self.dtype, _host(self), _host(source)):
        return NotImplemented
    _host(self).copy_(_host(source))
    return self


def _full_like(self: Any, *args: Any, **kwargs: Any) -> Any:
    """Adagrad makes its state at once."""
    if kwargs.keys() - {"memory_format"} or any(map(torch.is_tensor, args)):
        return NotImplemented
    return _to(torch.full_like(_host(self), *args, **kwargs), _device(self))


def _repr(self: Any, *, tensor_contents: str | None = None) -> Any:
    """`datasets.map` prints each tensor that its function uses."""
    host, printer, indent = _host(self), torch._tensor_str, len("tensor(")
    is_usual = torch._C._get_default_device() == "cpu" and printer.PRINT_OPTS.edgeitems
    if tensor_contents is not None or not host.numel() or not is_usual:
        return NotImplemented
    start = f"tensor({printer._tensor_str(host.detach(), indent)}"
    suffixes = torch.Tensor.__repr__(host)[len(start) : -1].replace(",", " ").split()
    return printer._add_suffixes(start, [f"device='{_device(self)}'", *suffixes], indent, False)


def _format(self: Any, spec: str) -> str:
    host = _host(self)
    if host.dim() == 0 and type(host) is torch.Tensor:
        return format(host, spec)
    return object.__format__(self, spec)
