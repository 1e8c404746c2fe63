"""Uses torch in a template's workers, from a parent whose OpenMP threads are running."""

import json

import numpy
import torch
from template_jobs import ask

import lazyaccel


def double(inbox, outbox):
    tensor = inbox.get()
    tensor.mul_(2)
    outbox.put(tensor + 1)
    inbox.get()


def total(tensors):
    return sum(tensors).item()


def draw():
    return [torch.rand(1).item(), numpy.random.rand()]


def parallel():
    torch.set_num_threads(2)
    return torch.ones(1 << 22).exp().log().mean().round().item()


PRELOAD = ["torch", "numpy.random"]

if __name__ == "__main__":
    context, found = lazyaccel.get_context(PRELOAD), {}
    found["parallel"] = [parallel(), ask(context, parallel)]
    loader = torch.utils.data.DataLoader(
        range(6), batch_size=2, num_workers=2, multiprocessing_context=context
    )
    found["batches"] = [batch.tolist() for batch in loader]
    there, back, shared = context.Queue(), context.Queue(), torch.ones(2)
    worker = context.Process(target=double, args=(there, back))
    worker.start()
    there.put(shared)
    found["queued"] = [back.get().tolist(), shared.tolist()]
    there.put(None)
    worker.join()
    found["many tensors"] = ask(context, total, [torch.ones(1) for _ in range(300)])
    found["distinct draws"] = len({*ask(context, draw), *ask(context, draw)})
    with lazyaccel.Pool(1, preload=PRELOAD) as pool:
        found["pool"] = pool.submit(torch.neg, torch.ones(1)).result().tolist()
    print(json.dumps(found))
