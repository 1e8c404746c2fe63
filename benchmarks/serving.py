"""Measures gunicorn's workers under `lazyaccel run --preload`, against dropping `--preload`.

    scripts/on-gpu H100,H100 python benchmarks/serving.py [--workers N] [--rounds N]

It needs a GPU or the model of one, gunicorn and sentence-transformers, and exits 1 if a bar is
missed. The time runs from the command until every worker has answered. The memory is the PSS of
all the server's processes then, in which a shared page counts once.
"""

import argparse
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support.serving import PATIENCE, connect, serving

BAR = 0.5
APP = """
from sentence_transformers import SentenceTransformer

model = SentenceTransformer({model!r})

def application(environ, start_response):
    model.encode("Some text")
    start_response("200 OK", [])
    yield b"answered"
    environ["wsgi.input"].read()  # The body never comes, so each worker takes only one request.
"""
COMMANDS = {
    "gunicorn": ["gunicorn"],
    "lazyaccel run gunicorn --preload": ["lazyaccel", "run", "-m", "gunicorn", "--preload"],
}


def memory_and_cpu(pid):
    """The MiB and the CPU seconds of a server and its workers."""
    workers = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    kibibytes = ticks = 0
    for each in (pid, *workers):
        kibibytes += int(Path(f"/proc/{each}/smaps_rollup").read_text().split("Pss:")[1].split()[0])
        ticks += sum(map(int, Path(f"/proc/{each}/stat").read_text().split(")")[-1].split()[11:15]))
    return kibibytes / 1024, ticks / 100


def measure(command, workers, folder):
    path, log = folder / "http.sock", folder / "log"
    options = f"--workers {workers} --timeout {PATIENCE} --bind unix:{path} app:application"
    path.unlink(missing_ok=True)  # The last server may not be gone yet.
    start = time.perf_counter()
    with ExitStack() as stack:
        command = [sys.executable, "-m", *command, *options.split()]
        server = stack.enter_context(serving(command, log, cwd=folder))
        connections = [stack.enter_context(connect(server, path)) for _ in range(workers)]
        for each in connections:
            each.sendall(b"POST / HTTP/1.0\r\nContent-Length: 1\r\n\r\n")
        if not all(b" 200 " in each.recv(1024) for each in connections):
            sys.exit(log.read_text())
        return time.perf_counter() - start, *memory_and_cpu(server.pid)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if min(options.workers, options.rounds) < 1:
        parser.error("--workers and --rounds must be 1 or more")
    with tempfile.TemporaryDirectory() as name:
        (Path(name) / "app.py").write_text(APP.format(model=options.model))
        runs = [
            [measure(command, options.workers, Path(name)) for command in COMMANDS.values()]
            for _ in range(options.rounds)
        ]
    theirs, ours = medians = [
        [statistics.median(column) for column in zip(*row, strict=True)]
        for row in zip(*runs, strict=True)
    ]
    print(f"{options.workers} workers serve {options.model}, median of {options.rounds}")
    for label, (seconds, memory, cpu) in zip(COMMANDS, medians, strict=True):
        print(f"  {label:<34}{seconds:6.1f} s {memory:7.0f} MiB {cpu:6.1f} s of CPU")
    seconds, memory, cpu = (mine / other for mine, other in zip(ours, theirs, strict=True))
    print(f"  {'ratio':<34}{seconds:6.2f}   {memory:7.2f}     {cpu:6.2f}")
    print(f"  The bars are {BAR} for time and for memory.")
    return 0 if max(seconds, memory) <= BAR else 1


if __name__ == "__main__":
    sys.exit(main())
