"""Computes on the GPU, and then starts workers that use it. It knows nothing of lazyaccel."""

import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import torch


class Records(torch.utils.data.Dataset):
    def __init__(self, transform):
        self.held, self.transform = torch.ones(2, 4, device="cuda"), transform

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return str(self.held[index].device), str(self.transform(torch.ones(4)).device)


steps = torch.zeros(())


def take_a_step():
    return steps.add_(1).item()


def evaluate(weight):
    return str((weight + 1).device)


if __name__ == "__main__":
    weight = torch.ones(4, device="cuda") * 2
    records = Records(lambda item: item.cuda())
    loader = torch.utils.data.DataLoader(records, batch_size=None, num_workers=1)
    found = {"epochs": [list(loader) for _ in range(2)]}
    steps += 5
    with multiprocessing.Pool(1) as pool:
        found["steps"] = [pool.apply(take_a_step), steps.item()]
        found["pool"] = pool.map(evaluate, [weight])
    with ProcessPoolExecutor(1) as executor:
        found["executor"] = executor.submit(evaluate, weight).result()
    print(json.dumps(found))
