"""Lets a real framework choose among simulated GPUs, and writes down the rank and its choice.

Usage: choose_device.py mesh|fabric|jax FOLDER
"""

import json
import os
import sys
from pathlib import Path

import lazyaccel

VISIBLE = [device.uuid for device in lazyaccel.devices(details=False)]


def torch_with_gpus():
    """Stand in for the calls that need hardware, and return the list of devices selected."""
    import torch

    selected = []

    def set_device(device):
        index = getattr(device, "index", device)
        if index >= len(VISIBLE):
            raise RuntimeError(f"invalid device ordinal {index}")
        selected.append(index)

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    join = torch.distributed.init_process_group
    torch.distributed.init_process_group = lambda *args, device_id=None, **kw: join(*args, **kw)
    torch.cuda.set_device = set_device
    torch.cuda.device_count = lambda: len(VISIBLE)
    torch.cuda.get_device_capability = lambda device=None: (7, 0)
    return selected


def mesh():
    selected = torch_with_gpus()
    import torch.distributed as dist

    dist.init_process_group("gloo")
    dist.device_mesh.init_device_mesh("cuda", (dist.get_world_size(),))
    dist.barrier()
    dist.destroy_process_group()
    return selected


def fabric():
    """The selected device, then the others that it was given."""
    selected = torch_with_gpus()
    from lightning_fabric import Fabric
    from lightning_fabric.strategies import DDPStrategy

    made = Fabric(accelerator="cuda", devices=2, strategy=DDPStrategy(process_group_backend="gloo"))
    made.launch()
    assert (made.world_size, made.global_rank) == (2, int(os.environ["RANK"]))
    assert selected == [made.device.index]
    return selected + [each.index for each in made.strategy.parallel_devices if each != made.device]


def jax():
    import jax

    jax.distributed.initialize(coordinator_bind_address=os.environ["JAX_COORDINATOR_ADDRESS"])
    return [int(index) for index in jax.config.values["jax_cuda_visible_devices"].split(",")]


if __name__ == "__main__":
    chosen = [VISIBLE[index] for index in globals()[sys.argv[1]]()]
    Path(sys.argv[2], f"{os.getpid()}.json").write_text(
        json.dumps([lazyaccel.local_rank(), chosen])
    )
