"""Each recipe in docs/defer.md: the real program fails after `import bitsandbytes`, and is cured.

The driver is NVIDIA's own, on a modelled GPU. Its cuInit returns 0, or 3 in a poisoned child.
"""

import http.client
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress

import pytest

from support import running
from support.running import HOME, run

pytestmark = [pytest.mark.wheels, pytest.mark.timeout(400)]
either_way = pytest.mark.parametrize("is_cured", [False, True], ids=["plain", "cured"])

MODEL = """
import ctypes
import bitsandbytes
def use_gpu(*_):
    return ctypes.CDLL("libcuda.so.1").cuInit(0)
"""
DEFER = "import lazyaccel; lazyaccel.defer()\n"


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch, on_gpu):
    on_gpu("H100")
    (tmp_path / "model.py").write_text(MODEL)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("LAZYACCEL_TIMEOUT", "120")


@contextmanager
def serving(is_cured, module, *arguments, **options):
    """Runs a server, whose output goes to the file `log`."""
    command = [sys.executable, "-m", *(["lazyaccel", "run", "-m"] if is_cured else []), module]
    with open("log", "w") as log:
        options.update(stdout=log, stderr=log, start_new_session=True)
        server = subprocess.Popen([*running.on_model, *command, *arguments], **options)
    try:
        yield
    finally:
        server.terminate()
        with suppress(subprocess.TimeoutExpired):
            server.wait(20)
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


SERVER = """
import bitsandbytes, torch
from transformers import GPT2Config, GPT2LMHeadModel
torch.set_num_threads(int(os.environ["THREADS"]))
model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_head=2, n_embd=64)).eval()
warm_up = lambda: model.generate(torch.tensor([[1, 2, 3]]), max_new_tokens=2).tolist()
expected = warm_up()

def application(environ, start_response):
    try:
        answer = f"{model.device.type == 'cuda' or warm_up() == expected} {model.cuda().device}"
    except RuntimeError as error:
        answer = str(error)
    start_response("200 OK", [])
    return [f"{os.getpid()} {answer}".encode()]
"""


@pytest.mark.full
@either_way
def test_gunicorn_serves_a_model_that_was_warmed_up_on_the_cpu(is_cured, tmp_path, monkeypatch):
    (tmp_path / "app.py").write_text(f"import os{SERVER}")
    monkeypatch.setenv("THREADS", "2" if is_cured else "1")  # With two, it would only hang.
    answers = {}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        options = ["--preload", "--bind", f"fd://{listener.fileno()}", "app:application"]
        options += ["--workers", "2", "--max-requests", "1", "--timeout", "200"]
        with serving(is_cured, "gunicorn", *options, pass_fds=[listener.fileno()]):
            for _ in range(3):  # Each worker serves once, so the third is a replacement.
                connection = http.client.HTTPConnection(*listener.getsockname(), timeout=300)
                connection.request("GET", "/")
                pid, _, answers[pid] = connection.getresponse().read().decode().partition(" ")
                connection.close()
    expected = "True cuda:0" if is_cured else "Cannot re-initialize CUDA"
    assert [answer[: len(expected)] for answer in answers.values()] == [expected] * 3
    assert "WORKER TIMEOUT" not in (tmp_path / "log").read_text()


def test_a_pth_file_turns_it_on_for_a_whole_image(tmp_path):
    (line,) = re.findall(r"echo '(.*)'", (HOME / "docs/defer.md").read_text(encoding="utf-8"))
    (tmp_path / "lazyaccel-defer.pth").write_text(line)
    code = "import site; site.addsitedir('.'); import model, lazyaccel"
    code += "; print(lazyaccel.is_fork_safe())"
    assert run("-c", code).stdout == "True\n"


LOADER = """
import model, torch
from torch.utils.data import DataLoader, Dataset
class Data(Dataset):
    def __len__(self):
        return 2
    def __getitem__(self, index):
        return torch.empty(1, device="cuda").device.index
loader = DataLoader(Data(), num_workers=2, pin_memory=True, persistent_workers=True)
print([batch.item() for epoch in range(2) for batch in loader])
"""


@pytest.mark.full
@either_way
def test_a_data_loader_that_pins_memory(is_cured, tmp_path):
    """The parent does start CUDA here, after its fork."""
    done = run("-c", f"{DEFER * is_cured}{LOADER}print(torch.cuda.is_initialized())")
    assert done.stdout == f"{[0] * 4}\nTrue\n" if is_cured else "re-initialize CUDA" in done.stderr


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


@pytest.mark.full
@either_way
def test_a_jupyter_kernel(is_cured, monkeypatch):
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    done = run("-c", NOTEBOOK, DEFER * is_cured, "import model", CELL, timeout=170)
    assert done.stdout == ("0\n" if is_cured else "3\n")
