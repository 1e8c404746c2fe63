"""A package's usual questions, and then real work on the GPU.

    python computations.py PACKAGE [defer]

With `defer`, two forked workers do the work before their parent does.
"""

import sys

from prelude import forked, show

import lazyaccel


def with_torch():
    import torch

    torch.manual_seed(3)
    cuda = torch.cuda
    answers = [cuda.is_available(), cuda.get_device_name(), cuda.is_bf16_supported()]
    cuda.set_device(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
    optimizer = torch.optim.AdamW(model.parameters())

    def work():
        model.cuda()
        losses = []
        for _ in range(3):
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(torch.randn(16, 8, device="cuda")).square().mean()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    return answers, work


def with_a_waiting_model():
    import torch
    from torch import nn

    torch.manual_seed(3)
    model, trained = (
        nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 8)) for _ in "12"
    )
    model[2].weight = model[0].weight
    model.to("cuda").half().load_state_dict(trained.state_dict())
    model.bfloat16()[0].bias.requires_grad_(False)
    optimizer = torch.optim.Adagrad(model.parameters())

    def work():
        for _ in range(3):
            model(torch.randn(16, 8, device="cuda").bfloat16()).square().mean().backward()
            optimizer.step()
        return [each.tolist() for each in model.state_dict().values()]

    return repr(model.state_dict()), work


def with_triton():
    import torch
    import triton
    import triton.language as tl

    @triton.jit
    def square(numbers):
        places = numbers + tl.arange(0, 8)
        tl.store(places, tl.load(places) * tl.load(places))

    def work():
        numbers = torch.arange(8, device="cuda")
        square[(1,)](numbers)
        return numbers.tolist()

    driver = triton.runtime.driver.active
    return [driver.get_current_target().arch, driver.utils.get_device_properties(0)], work


def with_cupy():
    import cupy

    runtime = cupy.cuda.runtime
    answers = [runtime.getDeviceCount(), runtime.getDeviceProperties(0)["multiProcessorCount"]]
    return answers, lambda: (cupy.arange(8) ** 2).tolist()


def with_numba():
    import numpy
    from numba import cuda

    def square(numbers):
        numbers[cuda.threadIdx.x] **= 2

    def work():
        numbers = cuda.to_device(numpy.arange(8))
        cuda.jit(square)[1, 8](numbers)
        return numbers.copy_to_host().tolist()

    return cuda.is_available(), work


def with_jax():
    import jax

    def work():
        numbers = jax.random.normal(jax.random.key(3), 8) ** 2
        return [numbers.device.platform, numbers.tolist()]

    return [jax.device_count(), jax.default_backend()], work


if __name__ == "__main__":
    package, *is_deferred = sys.argv[1:]
    if is_deferred:
        lazyaccel.defer()
    answers, work = globals()[f"with_{package}"]()
    is_safe = lazyaccel.is_fork_safe()
    workers = [forked(work, 120) for _ in range(2 if is_deferred else 0)]
    show({"answers": answers, "is_safe": is_safe, "results": [*workers, work()]})
