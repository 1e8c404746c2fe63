"""The real launchers, on loopback, on a simulated machine with 8 GPUs."""

import json
import shutil
import socket
import subprocess
import sys

import pytest

from support import needs
from support.launching import BATCH_SCRIPT, EXEC, MASK, STEP, restored_environ  # noqa: F401
from support.machine import gpu_uuid
from support.running import cli, program, run

pytestmark = pytest.mark.slow

# Each worker writes a file, since a launcher may interleave what they print.
WORKER = """\
import json, os, sys
import lazyaccel
if "--pin" in sys.argv:
    lazyaccel.pin()
with open(os.path.join(os.path.dirname(__file__), f"{os.getpid()}.json"), "w") as file:
    json.dump([lazyaccel.local_rank(), [d.uuid for d in lazyaccel.devices(details=False)]], file)
"""


@pytest.fixture
def worker(machine, tmp_path):
    machine.nvidia(8)
    (tmp_path / "worker.py").write_text(WORKER)
    return tmp_path / "worker.py"


@pytest.fixture
def launch(worker):
    """Runs a command, and returns each worker's local rank and the numbers of its GPUs."""
    numbers = {gpu_uuid(number): number for number in range(8)}

    def run_workers(*command):
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=150)
        assert done.returncode == 0, done.stdout + done.stderr
        reports = (json.loads(file.read_text()) for file in worker.parent.glob("*.json"))
        return sorted((rank, *map(numbers.get, uuids)) for rank, uuids in reports)

    return run_workers


@pytest.fixture
def torchrun(torch):
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [sys.executable, "-m", "torch.distributed.run", *rendezvous, "--nproc-per-node"]


@pytest.fixture
def mpirun(environ):
    program = shutil.which("mpirun.openmpi") or shutil.which("mpirun")
    if not program or not shutil.which("ompi_info"):
        pytest.skip("needs Open MPI's mpirun")
    environ.update(OMPI_MCA_oob_tcp_if_include="lo", PRTE_MCA_if_include="lo")
    return [program, "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-np"]


@needs.linux
def test_torchrun_starts_one_worker_for_each_device(torchrun, launch, worker, environ):
    environ.update(BATCH_SCRIPT)
    count = cli("count").stdout.strip()
    found = launch(*torchrun, count, worker, "--pin")
    assert found == [(rank, rank) for rank in range(8)]


@needs.linux
def test_torchrun_under_srun_runs_exec(torchrun, launch, worker, environ):
    environ.update({**STEP, "SLURM_LOCALID": "1", "SLURM_GPUS_PER_TASK": "2", MASK: "7,5"})
    found = launch(*torchrun, 2, "--no-python", *EXEC, "--", sys.executable, worker, "--pin")
    assert found == [(0, 7), (1, 5)]


def framework(name, folder, *options):
    return [*EXEC, *options, "--", sys.executable, program("choose_device"), name, folder]


@needs.linux
def test_device_mesh_needs_a_virtual_rank(torchrun, launch, tmp_path, environ):
    environ[MASK] = "6,2"
    command = [*torchrun, 2, "--no-python"]
    with pytest.raises(AssertionError, match="invalid device ordinal 1"):
        launch(*command, *framework("mesh", tmp_path / "unused"))
    assert launch(*command, *framework("mesh", tmp_path, "--virtual-rank")) == [(0, 6), (1, 2)]


@needs.linux
def test_fabric_needs_its_peers_too(torchrun, launch, tmp_path, environ):
    needs.module("lightning_fabric")
    environ[MASK] = "6,2"
    command = framework("fabric", tmp_path, "--virtual-rank", "--keep-peers")
    assert launch(*torchrun, 2, "--no-python", *command) == [(0, 6, 2), (1, 2, 6)]


@needs.linux
def test_jax_under_mpirun_takes_the_ranks_own_devices(mpirun, launch, tmp_path, environ):
    needs.module("jax")
    with socket.create_server(("127.0.0.1", 0)) as free:
        environ["JAX_COORDINATOR_ADDRESS"] = f"127.0.0.1:{free.getsockname()[1]}"
    command = framework("jax", tmp_path, "--virtual-rank", "--per-worker", 2)
    assert launch(*mpirun, 2, *command) == [(0, 0, 1), (1, 2, 3)]


@needs.linux
def test_mpirun_runs_exec(mpirun, launch, worker):
    found = launch(*mpirun, 4, *EXEC, "--per-worker", 2, "--", sys.executable, worker)
    assert found == [(0, 0, 1), (1, 2, 3), (2, 4, 5), (3, 6, 7)]


@needs.linux
def test_mpirun_with_more_ranks_than_devices(mpirun, launch, worker, environ):
    environ[MASK] = f"{gpu_uuid(6)},{gpu_uuid(2)}"
    found = launch(*mpirun, 3, *EXEC, "--share", "--", sys.executable, worker, "--pin")
    assert found == [(0, 6), (1, 2), (2, 6)]
    done = subprocess.run([*mpirun, "3", *EXEC, "--", "true"], capture_output=True, text=True)
    assert done.returncode == 2
    assert "no device is left for rank 2" in done.stderr


@needs.linux
def test_torchrun_under_mpirun_divides_each_ranks_devices(mpirun, torchrun, launch, worker):
    found = launch(*mpirun, 2, *EXEC, "--per-worker", 4, "--", *torchrun, 2, worker, "--pin")
    assert found == [(0, 0), (0, 4), (1, 1), (1, 5)]


@needs.linux
def test_mpirun_under_torchrun(mpirun, torchrun, launch, worker):
    found = launch(*torchrun, 1, "--no-python", *mpirun, 3, sys.executable, worker, "--pin")
    assert found == [(0, 0), (1, 1), (2, 2)]


def test_multiprocessing(machine, tmp_path):
    machine.nvidia(3)
    (tmp_path / "main.py").write_text(
        "import multiprocessing, lazyaccel\n"
        "def work(rank, results):\n"
        "    lazyaccel.pin(rank)\n"
        "    results.put((rank, lazyaccel.devices(details=False)[0].uuid))\n"
        "if __name__ == '__main__':\n"
        "    context = multiprocessing.get_context(lazyaccel.safe_start_method())\n"
        "    ranks, results = range(lazyaccel.device_count()), context.Queue()\n"
        "    for rank in ranks:\n"
        "        context.Process(target=work, args=(rank, results)).start()\n"
        "    print(sorted(results.get(timeout=60) for _ in ranks))\n"
    )
    done = run(tmp_path / "main.py")
    assert done.stdout == f"{[(rank, gpu_uuid(rank)) for rank in range(3)]}\n", done.stderr


@needs.linux
@pytest.mark.parametrize("call", ["pin(1)", "claim()"])
def test_a_forkservers_later_workers_follow_a_pin(machine, tmp_path, call):
    machine.nvidia(3)
    (tmp_path / "main.py").write_text(
        "import multiprocessing, lazyaccel\n"
        "def count(method):\n"
        "    with multiprocessing.get_context(method).Pool(1) as pool:\n"
        "        return pool.apply(lazyaccel.device_count)\n"
        "if __name__ == '__main__':\n"
        "    with multiprocessing.get_context('forkserver').Pool(1) as early:\n"
        f"        lazyaccel.{call}\n"
        "        print(count('forkserver'), early.apply(lazyaccel.device_count))\n"
    )
    done = run(tmp_path / "main.py")
    assert (done.stdout, done.stderr) == ("1 3\n", "")


@needs.cuda_python
def test_a_data_loaders_workers_keep_their_ranks_device(machine, torch, stand_in_cuda, tmp_path):
    machine.nvidia(8)
    (tmp_path / "main.py").write_text(
        "import lazyaccel\n"
        "from torch.utils.data import DataLoader\n"
        "def collate(batch):\n"
        "    lazyaccel.pin()\n"
        "    lazyaccel.init('cuda')\n"
        "    return [device.uuid for device in lazyaccel.devices(details=False)]\n"
        "if __name__ == '__main__':\n"
        "    lazyaccel.pin()\n"
        "    lazyaccel.init('cuda')\n"
        "    loader = DataLoader([0], num_workers=1, collate_fn=collate)\n"
        "    loader.multiprocessing_context = lazyaccel.safe_start_method()\n"
        "    print(*loader)\n"
    )
    done = run(tmp_path / "main.py", env={"LOCAL_RANK": 5})
    assert done.stdout == f"{[gpu_uuid(5)]}\n", done.stderr
