"""What the tools advise must be true of the real frameworks, and on every kind of machine."""

import json
import os
import re
from traceback import StackSummary

import pytest

import lazyaccel
from lazyaccel._tools.culprits import cures
from lazyaccel._tools.vendors.cuda._trap import CudaTrap
from lazyaccel.testing import simulate
from support.running import cli, shown

SITE = "/env/site-packages"


def answer(call):
    expression = re.sub(r" \((on|for) .*", "", CudaTrap.advice[call])
    return eval(expression, {"lazyaccel": lazyaccel, "index": 0})


@pytest.mark.parametrize(
    ("machine", "built", "is_cuda", "count"),
    [
        ({"cuda": 2}, "cuda", True, 2),
        ({"rocm": 3}, "rocm", True, 3),
        ({"cuda": 2, "rocm": 3}, "rocm", True, 3),
        ({"xpu": 1}, "xpu", False, 1),
        ({"cuda": 0}, "cuda", False, 0),
        ({"cuda": 2}, "rocm", False, 0),
    ],
)
def test_a_replacement_gives_torchs_answer(machine, built, is_cuda, count):
    with simulate(**machine, built={"torch": [built], "cupy": ["cuda"]}):
        assert answer("torch.cuda.is_available") is is_cuda
        assert answer("torch.cuda.device_count") == (count if is_cuda else 0)
        assert answer("torch.accelerator.is_available") is (count > 0)
        assert answer("torch.accelerator.device_count") == count
        assert answer("getDeviceCount") == answer("cudaGetDeviceCount") == machine.get("cuda", 0)
        assert answer("cupy.is_available") is bool(machine.get("cuda"))
        if is_cuda:
            assert answer("torch.cuda.get_device_name") == lazyaccel.devices(built)[0].name
            assert answer("torch.cuda.get_device_capability") == {"cuda": (9, 0)}.get(built)
            assert answer("torch.cuda.memory.mem_get_info") == lazyaccel.free_memory(built)[0]


@pytest.mark.parametrize(
    "call",
    ["torch.utils._triton.has_triton()", "triton.runtime.driver.active.get_current_target()"],
)
def test_there_is_none_for_another_question_that_asks_torch_on_the_way(call):
    module, _, name = call.removesuffix("()").rpartition(".")
    stack = StackSummary.from_list(
        [
            ("/app.py", 1, "<module>", call),
            (os.path.normpath(f"{SITE}/{module.replace('.', '/')}.py"), 1, name, ""),
            (os.path.normpath(f"{SITE}/torch/cuda/__init__.py"), 1, "is_available", ""),
        ]
    )
    assert CudaTrap.advice.keys().isdisjoint(cures.called(stack))


def test_a_model_that_is_moved_can_wait():
    module = os.path.normpath(f"{SITE}/torch/nn/modules/module.py")
    frames = [("/app.py", 1, "<module>", "model.to(gpu)"), (module, 1, "to", "")]
    advice, is_cure = cures.guess(StackSummary.from_list(frames))
    assert (is_cure, "`lazyaccel run`" in advice) == (True, True)
    frames[1] = (module, 1, "_call_impl", "")
    assert cures.guess(StackSummary.from_list(frames))[1] is False


@pytest.mark.full
@pytest.mark.wheels
def test_each_name_in_the_advice_is_where_the_framework_defines_it():
    names = sorted(name for name in CudaTrap.advice if "." in name)
    source = f"""
        import importlib, inspect
        from lazyaccel._fork import stacks
        def found(module, name):
            module = importlib.import_module(module)
            code = inspect.unwrap(getattr(getattr(module, "CudaDriver", module), name)).__code__
            return f"{{stacks.module_in(code.co_filename)}}.{{code.co_name}}"
        show([found(*name.rsplit(".", 1)) for name in {names}])
    """
    assert shown(source) == names


QUESTIONS = """
import cupy, torch, torch.utils._triton
cupy.cuda.runtime.getDeviceCount(), cupy.is_available(), cupy.cuda.is_available()
torch.cuda.is_available(), torch.cuda.device_count(), torch.cuda.current_device()
torch.cuda.get_device_capability(), torch.cuda.get_device_name(), torch.cuda.get_arch_list()
torch.cuda.get_device_properties(0), torch.cuda.is_bf16_supported()
torch.accelerator.is_available(), torch.accelerator.device_count()
torch.get_device_module(), torch.__config__.show(), torch.utils._triton.has_triton()
model = torch.nn.Linear(2, 2).to("cuda").half()
"""


@pytest.mark.wheels
def test_check_import_finds_the_usual_questions_and_a_model_clean_under_defer(install):
    install({"asks.py": QUESTIONS})
    done = cli("check-import", "--json", "--defer", "--timeout", "170", "asks", timeout=175)
    assert json.loads(done.stdout)["modules"][0]["verdict"] == "clean", done.stdout
