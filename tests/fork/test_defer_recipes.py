"""Each recipe in docs/defer.md: the real program crashes after `import bitsandbytes`, and is cured.

The driver is NVIDIA's own. With no GPU its cuInit returns 100, and crashes in a poisoned child.
"""

import http.client
import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress

import pytest

from lazyaccel.testing import simulate
from support import h100
from support.running import AS_USER, HOME, cli, run

pytestmark = [
    pytest.mark.wheels,
    pytest.mark.timeout(400),
    pytest.mark.parametrize("real_libcuda", ["13.2.0"], indirect=True),
]
either_way = pytest.mark.parametrize("is_cured", [False, True], ids=["plain", "cured"])

MODEL = """
import ctypes
import bitsandbytes
def use_gpu(*_):
    return ctypes.CDLL("libcuda.so.1").cuInit(0)
"""
DEFER = "import lazyaccel; lazyaccel.defer()\n"


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch, real_libcuda):
    (tmp_path / "model.py").write_text(MODEL)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("LAZYACCEL_TIMEOUT", "120")


@pytest.fixture
def simulated_gpu():
    with simulate(cuda=1):
        yield


@contextmanager
def serving(is_cured, module, *arguments, **options):
    """Runs a server, whose output goes to the file `log`."""
    command = [sys.executable, "-m", *(["lazyaccel", "run", "-m"] if is_cured else []), module]
    with open("log", "w") as log:
        options.update(stdout=log, stderr=log, start_new_session=True)
        server = subprocess.Popen([*AS_USER, *command, *arguments], **options)
    try:
        yield
    finally:
        server.terminate()
        with suppress(subprocess.TimeoutExpired):
            server.wait(20)
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def test_the_example():
    script = HOME / "examples/crash.py"
    assert run(script).stdout == "the worker crashed with SIGSEGV\n"
    assert cli("run", script).stdout == "the worker ran, and found no GPU\n"


@either_way
def test_gunicorn_with_preload(is_cured, simulated_gpu, tmp_path):
    (tmp_path / "app.py").write_text(
        "from model import use_gpu\n"
        "def application(environ, start_response):\n"
        "    start_response('200 OK', [])\n"
        "    return [b'%d' % use_gpu()]\n"
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        options = ["--preload", "--bind", f"fd://{listener.fileno()}", "app:application"]
        with serving(is_cured, "gunicorn", *options, pass_fds=[listener.fileno()]):
            connection = http.client.HTTPConnection(*listener.getsockname(), timeout=120)
            try:
                connection.request("GET", "/")
                answer = connection.getresponse().read()
            except ConnectionError:
                answer = None
            connection.close()
    has_crashed = "SIGSEGV" in (tmp_path / "log").read_text()
    assert (answer, has_crashed) == ((b"100", False) if is_cured else (None, True))


CELERY = """
from celery import Celery
app = Celery(broker="filesystem://", backend=f"file://{os.getcwd()}/results")
app.conf.broker_transport_options = {"data_folder_in": "queue", "data_folder_out": "queue"}
"""


@either_way
def test_celerys_prefork_pool(is_cured, simulated_gpu, tmp_path):
    for folder in ("queue", "results"):
        (tmp_path / folder).mkdir()
    tasks = f"import os, model{CELERY}app.task(name='use')(model.use_gpu)"
    (tmp_path / "tasks.py").write_text(tasks)
    client = f"import os{CELERY}print(app.send_task('use').get(120, propagate=False))"
    options = ["-A", "tasks", "worker", "--pool", "prefork", "--concurrency", "1"]
    with serving(is_cured, "celery", *options):
        answer = run("-c", client, timeout=150).stdout
    assert answer == "100\n" if is_cured else "SIGSEGV" in answer


@either_way
def test_datasets_map(is_cured, simulated_gpu):
    code = """
from model import use_gpu
from datasets import Dataset
rows = Dataset.from_dict({"row": [0, 1]}).map(lambda row: {"result": use_gpu()}, num_proc=2)
print(list(rows["result"]))
"""
    done = run("-c", DEFER * is_cured + code)
    assert done.stdout == "[100, 100]\n" if is_cured else "abruptly died" in done.stderr


LOADER = """
import model, torch
from torch.utils.data import DataLoader, Dataset
class Data(Dataset):
    def __len__(self):
        return 2
    def __getitem__(self, index):
        return {use}
loader = DataLoader(Data(), num_workers=2, pin_memory=True, persistent_workers=True)
print([batch.item() for epoch in range(2) for batch in loader])
"""


@either_way
def test_a_data_loader_that_pins_memory(is_cured, tmp_path):
    """Only the stand-in has memory to pin, and there the parent does start CUDA, after its fork."""
    code = DEFER * is_cured + LOADER
    done = run("-c", code.format(use="model.use_gpu()"))
    assert done.stdout == f"{[100] * 4}\n" if is_cured else "Segmentation fault" in done.stderr
    code += "print(torch.cuda.is_initialized())"
    done = run(
        "-c", code.format(use="torch.cuda.mem_get_info()[1] >> 30"), env=h100.build(tmp_path)
    )
    assert done.stdout == f"{[79] * 4}\nTrue\n" if is_cured else "re-initialize CUDA" in done.stderr


NOTEBOOK = """
import sys
from jupyter_client.manager import run_kernel
with run_kernel(startup_timeout=120) as kernel:
    assert kernel.ip == "127.0.0.1"
    for cell in sys.argv[1:]:
        kernel.execute_interactive(cell, timeout=120)
"""
CELL = """
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
    print(pool.submit(model.use_gpu).result())
"""


@either_way
def test_a_jupyter_kernel(is_cured, simulated_gpu, monkeypatch):
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    done = run("-c", NOTEBOOK, DEFER * is_cured, "import model", CELL, timeout=170)
    assert done.stdout == "100\n" if is_cured else "BrokenProcessPool" in done.stderr
