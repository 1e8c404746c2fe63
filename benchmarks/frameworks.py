"""Checks lazyaccel's answers against Lightning's and accelerate's own, on simulated masks.

    pip install . torch==2.14.1 lightning accelerate
    python benchmarks/frameworks.py

It needs Linux, a C compiler and torch's CUDA wheel, and no GPU. The packages are real and
unpatched: they count eight GPUs through a stand-in for NVML, while lazyaccel reads the same GPUs
from files. It prints each difference, and exits 1 if one is not explained here.
"""

import os
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from unittest import mock

CHECKOUT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(CHECKOUT), str(CHECKOUT / "tests")]
import lazyaccel  # noqa: E402
from support import nvml  # noqa: E402
from support.machine import Machine, gpu_uuid  # noqa: E402

GPUS, MASK = 8, "CUDA_VISIBLE_DEVICES"
MASKS = [
    *(None, "", "-1", "0", "7", "8", "3,1", "7,6,5,4,3,2,1,0", "1,2,", " 2, 4", "1,,2", "2,-1,3"),
    *("1,9,2", "1,1", "0,3,0", "all", "NoDevFiles", "0-3", "1gpu,2", "+5", "03"),
    *(gpu_uuid(5), f"{gpu_uuid(6)[:12]},{gpu_uuid(2)}", f"{gpu_uuid(1)},0", f"0,{gpu_uuid(1)}"),
    *(f"{gpu_uuid(4)},{gpu_uuid(4)}", "GPU-", "GPU-00000000", f"{gpu_uuid(3)},GPU-00000000"),
]
LAUNCHES = [
    {"LOCAL_RANK": "3", "TORCHELASTIC_RUN_ID": "none"},
    {
        "SLURM_LOCALID": "2",
        "SLURM_NTASKS": "4",
        "SLURM_NTASKS_PER_NODE": "4",
        "SLURM_JOB_ID": "7",
        "SLURM_STEP_ID": "0",
    },
    {"OMPI_COMM_WORLD_LOCAL_RANK": "5"},
    {"MPI_LOCALRANKID": "1"},
    {"MV2_COMM_WORLD_LOCAL_RANK": "6"},
]


def main():
    if len(sys.argv) == 1:  # The loader reads LD_LIBRARY_PATH only as a process starts.
        with tempfile.TemporaryDirectory() as folder:
            return subprocess.call([sys.executable, __file__, "compare"], env=eight_gpus(folder))
    warnings.simplefilter("ignore")
    agreed, asked, unexplained = Counter(), Counter(), 0
    for question, setting, theirs, ours, excuse in (*under_masks(), *under_launchers()):
        asked[question] += 1
        agreed[question] += theirs == ours
        if theirs != ours:
            unexplained += not excuse
            print(f"{question}, {setting}: {theirs}, not {ours}: {excuse or 'UNEXPLAINED'}")
    print()
    for question in asked:
        print(f"{agreed[question]:3} of {asked[question]:3} agree  {question}")
    print(f"{agreed.total():3} of {asked.total():3} agree, {unexplained} unexplained")
    return 1 if unexplained else 0


def eight_gpus(folder):
    source = CHECKOUT / "tests/support/nvml.c"
    subprocess.run(
        ["cc", "-shared", "-fPIC", source, "-o", f"{folder}/libnvidia-ml.so.1"], check=True
    )
    return {
        "PATH": os.defpath,
        "LD_LIBRARY_PATH": folder,
        "LAZYACCEL_ROOT": str(Machine(Path(folder, "root")).nvidia(GPUS).root),
        **nvml.reporting(*map(nvml.gpu, range(GPUS))),
    }


def under_masks():
    """Each question and setting, with their answer, ours, and why those may differ."""
    import torch
    from accelerate.commands.launch import launch_command_parser
    from accelerate.utils import is_cuda_available, prepare_simple_launcher_cmd_env
    from accelerate.utils.imports import get_torch_accelerator_backend
    from lightning.pytorch.accelerators.cuda import CUDAAccelerator, _get_gpu_id

    if not torch.version.cuda:
        sys.exit("This needs torch's CUDA wheel, since the CPU wheel never counts GPUs.")
    for mask in MASKS:
        with mock.patch.dict(os.environ, {} if mask is None else {MASK: mask}):
            gpus, setting = lazyaccel.devices(package="torch"), f"mask {mask!r}"
            count, indices = len(gpus), [gpu.physical_index for gpu in gpus]
            for question, theirs, ours in (
                ("Lightning's count", CUDAAccelerator.auto_device_count(), count),
                ("Lightning's availability", CUDAAccelerator.is_available(), count > 0),
                ("accelerate's availability", is_cuda_available(), count > 0),
                (
                    "accelerate's device type",
                    get_torch_accelerator_backend()[0] or "cpu",
                    lazyaccel.device_type(),
                ),
                (
                    "torch's NVML index",
                    [torch.cuda._get_nvml_device_index(index) for index in range(count)],
                    indices,
                ),
            ):
                yield question, setting, theirs, ours, None
            if not gpus:
                continue
            texts = [_get_gpu_id(index) for index in range(count)]
            is_plain = all(text.isdigit() for text in texts)
            excuse = None if is_plain else "it repeats the mask's text"
            theirs = list(map(int, texts)) if is_plain else texts
            yield "Lightning's physical index", setting, theirs, indices, excuse

            # What a child sees when launched on our last GPU. accelerate takes physical indices.
            options = launch_command_parser().parse_args(["--gpu_ids", str(indices[-1]), "x.py"])
            options.num_machines = options.num_cpu_threads_per_process = 1
            options.use_cpu = False
            options.mixed_precision = options.dynamo_backend = "no"
            theirs = seen_under({MASK: prepare_simple_launcher_cmd_env(options)[1][MASK]})
            ours = seen_under(lazyaccel.mask_for(gpus[-1:]))
            yield "accelerate's mask for a child", setting, theirs, ours, None


def seen_under(variables):
    import torch

    with mock.patch.dict(os.environ, variables):
        return [torch.cuda._get_nvml_device_index(n) for n in range(torch.cuda.device_count())]


def under_launchers():
    from accelerate.utils import get_cpu_distributed_information
    from lightning.fabric.plugins.environments import SLURMEnvironment, TorchElasticEnvironment

    for launch in LAUNCHES:
        with mock.patch.dict(os.environ, launch):
            setting, ours = next(iter(launch)), lazyaccel.local_rank()
            excuse = "it does not read Slurm's variables" if "SLURM" in setting else None
            theirs = get_cpu_distributed_information().local_rank
            yield "accelerate's local rank", setting, theirs, ours, excuse
            for cluster in (TorchElasticEnvironment, SLURMEnvironment):
                if cluster.detect():
                    yield "Lightning's local rank", setting, cluster().local_rank(), ours, None


if __name__ == "__main__":
    sys.exit(main())
