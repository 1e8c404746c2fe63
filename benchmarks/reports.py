"""Counts the kinds of reported CUDA errors after a fork that a prefix cures, with no edit.

    scripts/on-gpu H100,H100 python benchmarks/reports.py [--keep FOLDER] [NAME...]

Each program is what a parent had done, followed by the host that then forked its workers. They are
the pairs in 30 public reports, as labelled by a model. A program counts only if it fails as it is.
It needs a GPU or the model of one, torch, gunicorn, Celery and datasets.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support.serving import PATIENCE, connect, post, serving

START = """
import multiprocessing, os, torch

def work(_=None):
    result = use_the_gpu()
    assert result.is_cuda
    return "the worker used the GPU"
"""
PARENTS = {
    "asked": """
device = "cuda" if torch.cuda.is_available() else "cpu"
use_the_gpu = lambda: torch.ones(2, device=device)
""",
    "model": """
model = torch.nn.Linear(2, 2).to("cuda").eval()
use_the_gpu = lambda: model(torch.ones(2, device="cuda"))
""",
    "tensor": """
table = torch.ones(2).cuda()
use_the_gpu = lambda: table * 2
""",
    "computed": """
model = torch.nn.Linear(2, 2).cuda()
use_the_gpu = lambda: model(torch.ones(2, device="cuda"))
if __name__ == "__main__":
    use_the_gpu().sum().backward()
""",
    "cuInit": """
import ctypes
ctypes.CDLL("libcuda.so.1").cuInit(0)
use_the_gpu = lambda: torch.ones(2, device="cuda")
""",
}
HOSTS = {
    "Process": """
def report():
    print(work())

if __name__ == "__main__":
    multiprocessing.Process(target=report).start()
""",
    "engine": """
def report():
    print(work())

if __name__ == "__main__":  # It chooses as vLLM's engine did.
    method = "spawn" if torch.cuda.is_initialized() else "fork"
    multiprocessing.get_context(method).Process(target=report).start()
""",
    "Pool": """
if __name__ == "__main__":
    with multiprocessing.Pool(1) as pool:
        print(pool.apply(work))
""",
    "DataLoader": """
class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 1
    def __getitem__(self, index):
        return work()

if __name__ == "__main__":
    print(*torch.utils.data.DataLoader(Data(), num_workers=1))
""",
    "datasets": """
if __name__ == "__main__":
    import datasets
    rows = datasets.Dataset.from_dict({"row": [0]})
    print(*rows.map(lambda row: {"answer": work()}, num_proc=1)["answer"])
""",
    "gunicorn": """
def application(environ, start_response):
    start_response("200 OK", [])
    return [work().encode()]
""",
    "Celery": """
from queues import app
app.task(work, name="work")
""",
}
QUEUES = """
import os, celery
app = celery.Celery(broker="filesystem://", backend=f"file://{os.getcwd()}")
app.conf.broker_transport_options = {"data_folder_in": "queue", "data_folder_out": "queue"}
"""
PROGRAMS = (
    *("asked-engine", "asked-Process", "asked-Celery"),
    *("model-Process", "model-gunicorn", "model-datasets"),
    *("tensor-Process", "tensor-gunicorn", "tensor-datasets"),
    *("computed-DataLoader", "computed-Pool", "cuInit-Process"),
)
PREFIXES = ("", "lazyaccel run", "lazyaccel run --clean-workers")


def output_of(command, folder):
    options = {"cwd": folder, "timeout": PATIENCE + 60, "capture_output": True, "text": True}
    return subprocess.run([sys.executable, *command], **options).stdout


def works(host, prefix, folder):
    start, log = ["-m", *prefix.split()] if prefix else [], folder / "log"
    if host == "gunicorn":
        (folder / "http.sock").unlink(missing_ok=True)  # The last server may not be gone yet.
        options = f"-m gunicorn --preload --timeout {PATIENCE} --bind unix:http.sock program"
        with serving([sys.executable, *start, *options.split()], log, cwd=folder) as server:
            answer = post(connect(server, folder / "http.sock"))[1].decode()
    elif host == "Celery":
        (folder / "queue").mkdir(exist_ok=True)
        (folder / "queues.py").write_text(QUEUES)
        options = "-m celery --app program worker --concurrency 1"
        with serving([sys.executable, *start, *options.split()], log, cwd=folder):
            client = f"from queues import app; print(app.send_task('work').get({PATIENCE}))"
            answer = output_of(["-c", client], folder)
    else:
        answer = output_of([*start, "program.py"], folder)
    return "the worker used the GPU" in answer


def cure_of(name, folder):
    """The first prefix under which the program works, or None."""
    parent, host = name.split("-")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "program.py").write_text(START + PARENTS[parent] + HOSTS[host])
    return next((prefix for prefix in PREFIXES if works(host, prefix, folder)), None)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(PROGRAMS))
    parser.add_argument("--keep", type=Path, help="write the programs here, to read them")
    options = parser.parse_args()
    if unknown := set(options.names) - set(PROGRAMS):
        parser.error(f"no such program: {', '.join(unknown)}")
    os.environ["HF_HUB_OFFLINE"] = "1"
    cures = []
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.names or PROGRAMS:
            cures.append(cure := cure_of(name, (options.keep or Path(scratch)).absolute() / name))
            print(
                f"{name:<22}{'not cured' if cure is None else cure or 'never failed'}", flush=True
            )
    failing = len(cures) - cures.count("")
    print(f"A prefix cures {sum(map(bool, cures))} of the {failing} programs that fail.")
    print(f"`lazyaccel run` alone cures {cures.count(PREFIXES[1])}.")


if __name__ == "__main__":
    main()
