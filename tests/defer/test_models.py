"""A model that waits for its worker does what it does in the plain program, on modelled GPUs."""

import json

import pytest

from support import native
from support.running import TESTS, program, run, shown

pytestmark = [pytest.mark.wheels, pytest.mark.timeout(900)]


@pytest.fixture(autouse=True)
def _patience(monkeypatch):
    monkeypatch.setenv("LAZYACCEL_TIMEOUT", "120")


def output_of(name, *arguments, **options):
    done = run(program(name), *arguments, timeout=800, **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_each_program_does_what_it_does_without_defer(working_cuda, tmp_path):
    engine = native.library(tmp_path / "engine.so", (TESTS / "support/copy_engine.c").read_text())
    plain = output_of("waiting_model", env={"LD_PRELOAD": engine})
    deferred = output_of("waiting_model", "defer", env={"LD_PRELOAD": engine})

    def column(name, programs):
        return {each: outcome[name] for each, outcome in programs.items()}

    for group in ("waits", "pays"):
        assert not [each for each in deferred[group].items() if isinstance(each[1], str)]
        assert column("result", deferred[group]) == column("result", plain[group])
        is_safe = column("is_safe", deferred[group])
        assert is_safe == dict.fromkeys(is_safe, group == "waits")

    sent, usual = (column("uploads", each["waits"] | each["pays"]) for each in (deferred, plain))
    assert len(usual["identity"]) == 10  # The tied weight goes once.
    assert sent["a_dropped_model"] == sent["back_to_the_cpu"] == []
    assert set(sent["loading"]) == set(usual["loading"][10:])  # Only the new weights go.
    # These skip a copy, or upload memory that was never written.
    others = {"a_dropped_model", "back_to_the_cpu", "loading", "sharing_data", "pickling"}
    others.add("every_optimizer")
    assert {name for name in sent if sorted(sent[name]) != sorted(usual[name])} <= others


@pytest.mark.parametrize(
    "parts", [("module",), pytest.param(("weight", "buffer"), marks=pytest.mark.full)], ids="-".join
)
def test_each_method_and_attribute_is_that_of_a_model_on_the_gpu(working_cuda, parts):
    calls = output_of("waiting_tensor", *parts)
    assert len(calls) > 60
    assert {name: each for name, each in calls.items() if each["waiting"] != each["plain"]} == {}
    needs_no_gpu = {name for name, each in calls.items() if each["still_waits"]}
    assert needs_no_gpu >= calls.keys() & {"module.half", "weight.device", "buffer.shape"}
    assert not needs_no_gpu & {"module.share_memory", "weight.sum", "buffer.__add__"}


@pytest.mark.gpu(computes=True)
def test_forked_workers_train_a_waiting_model_as_the_plain_program_does():
    plain = output_of("computations", "a_waiting_model")
    assert not plain["is_safe"]
    cured = plain | {"is_safe": True, "results": plain["results"] * 3}
    assert output_of("computations", "a_waiting_model", "defer") == cured


def test_the_compiler_may_be_imported_while_a_model_waits(working_cuda):
    code = """
        import lazyaccel; lazyaccel.defer()
        import torch
        model = torch.nn.Linear(2, 2).cuda()
        assert "torch._dynamo" not in sys.modules
        torch.optim.AdamW(model.parameters())
        class Kind(torch.Tensor): pass

        @torch.compile(backend="eager", fullgraph=True)
        def work(numbers):
            return torch.Tensor._make_subclass(Kind, model(numbers))

        is_safe, result = lazyaccel.is_fork_safe(), work(torch.ones(2, device="cuda"))
        show([is_safe, type(result).__name__, result.is_cuda])
    """
    assert shown(code, timeout=800) == [True, "Kind", True]
