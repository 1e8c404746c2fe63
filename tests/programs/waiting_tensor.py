"""Each method and attribute of a tensor and its module, both waiting and really moved, as JSON.

Starting CUDA anew for each call would take many minutes. So it starts once, and a stand-in for
defer()'s adapter of torch.cuda says whether the next model may wait. The weights are zeros, which
is all that the GPU model reads back.
"""

import inspect
import re
import sys
import warnings
from functools import partial
from types import SimpleNamespace

import torch
import torch._dynamo  # Without it, each payment would leave a guard behind.
from prelude import show
from torch import nn

from lazyaccel._defer import _models

may_wait = False
_models.install(
    SimpleNamespace(
        package=SimpleNamespace(can_defer=lambda: may_wait, on_end=[], settings_made=0),
        set_up=torch.cuda.init,
        free_memory=lambda index: torch.cuda.mem_get_info(index)[0],
    )
)

# A call is tried with each of these, until torch accepts their types.
ARGUMENTS = (
    "",
    "other",
    "0",
    "0, 1",
    "other, other",
    "0, index",
    "0, index, other",
    "0, 1, 1",
    "0, index, other, 'mean'",
    "(index,), other",
    "other, 0, 0",
    "(2, 2), 1",
    "(2, 2)",
    "(2, 2), (2, 1)",
    "id",
    "torch.float16",
    "'cuda:1'",
    "'name'",
    "{}",
    "'name', None",
    "torch.Tensor",
)
# The GPU model cannot run these, or they are the class's own machinery.
LEFT_OUT = re.compile(
    r"__(class|dict|del\w*|[gs]etattr\w*|init\w*|new|subclasshook|torch_\w+|weakref|sizeof)__|"
    r"__(doc|annotations|hash|dir)__|compile"
)


def described(value, subject):
    if isinstance(value, torch.Tensor):
        facts = [value.device, value.dtype, value.shape, value.requires_grad, value.grad_fn]
        strides = value.stride() if value.layout == torch.strided else None
        return [type(value).__name__, value is subject, strides, *map(described, facts, facts)]
    if isinstance(value, nn.Module):
        return [repr(value), described([value._parameters, value._buffers], subject)]
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, list | tuple) or inspect.isgenerator(value):
        return [described(each, subject) for each in value]
    return re.sub(r"0x[0-9a-f]{6,}|\d{10,}", "N", repr(value))


def outcome(waits, part, name, arguments):
    """What the call gives, the model after it, and whether the model still waited then."""
    global may_wait
    model = nn.Linear(2, 2, bias=False)
    nn.init.zeros_(model.weight)
    model.register_buffer("buffer", torch.zeros(2, 2))
    model.register_buffer("other", torch.zeros(2, 2))
    model.register_buffer("index", torch.zeros(2, dtype=torch.long))
    may_wait = waits
    model.cuda()
    assert (type(model.weight) is not nn.Parameter) == waits
    subject = model if part == "module" else getattr(model, part)
    names = {"torch": torch, "other": model.other, "index": model.index}
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        try:
            value = getattr(subject, name)
            if callable(value):
                value = eval(f"call({arguments})", {"call": value, **names})
        except Exception as error:
            value = error
    still_waits, may_wait = type(names["index"]) is not torch.Tensor, False
    found = [described(value, subject), [str(each.message) for each in warned]]
    _models.pay()
    is_refused = isinstance(value, TypeError) or value is NotImplemented
    return [*found, described(model, subject)], still_waits, is_refused


def compare(part, name):
    for arguments in ARGUMENTS:
        call = partial(outcome, part=part, name=name, arguments=arguments)
        plain, _, is_refused = call(waits=False)
        if not is_refused:
            break
    waiting, still_waits, _ = call(waits=True)
    return {"plain": plain, "waiting": waiting, "still_waits": still_waits, "arguments": arguments}


torch.set_warn_always(True)
torch.storage._set_always_warn_typed_storage_removal(True)
calls = {}
for part in sys.argv[1:]:
    for name in dir(nn.Module() if part == "module" else torch.Tensor):
        if not re.match(r"_[^_]", name) and not LEFT_OUT.fullmatch(name):
            print(part, name, file=sys.stderr, flush=True)
            calls[f"{part}.{name}"] = compare(part, name)
show(calls)
