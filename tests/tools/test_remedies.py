"""Each host is told its own way out of a late fork, and following it ends the failure."""

import json
import re
import shutil
import subprocess
import time

import pytest

from support.running import cli, program, run
from support.watching import SMALL_TORCH

pytestmark = pytest.mark.slow

NOTICE = "lazyaccel: this server has used a device before forking"
#: A parent that has started the real driver, and a job that says whether its worker can.
GPU = """
import ctypes, os, lazyaccel
def start():
    return ctypes.CDLL("libcuda.so.1").cuInit(0)
def job():
    if start() == 0:
        return "works"
    try:
        lazyaccel.init("cuda")
    except lazyaccel.PoisonedForkError as error:
        return str(error).splitlines()[-1]
def report():
    os.write(1, f"job: {job()}\\n".encode())
if "IDLE" not in os.environ:
    start()
"""


@pytest.fixture(autouse=True)
def _app(working_cuda, install, tmp_path, monkeypatch):
    install({"gpu.py": GPU})
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))


def job_of(done):
    found = set(re.findall(r"job: (.*)", done.stdout))
    assert len(found) == 1, done.stdout + done.stderr
    return found.pop()


def option_in(advice):
    return re.search("`(?:lazyaccel run )?(--.*?)`", advice)[1].split()


def told_at_boot(done):
    """The server's advice, which its workers repeat."""
    advice = job_of(done)
    assert (done.stderr.count(NOTICE), done.stderr.count(advice)) == (1, 1), done.stderr
    return advice


POOL = """
import gpu, lazyaccel, {module}
if __name__ == "__main__":
    pool = {context}.Pool(1)
    pool.apply(gpu.report)
    pool.close()
    pool.join()
"""


@pytest.mark.parametrize(
    "module", ["multiprocessing", pytest.param("multiprocess", marks=pytest.mark.wheels)]
)
def test_a_pool_gets_clean_workers_and_is_not_nagged(tmp_path, module):
    main = tmp_path / "main.py"
    main.write_text(POOL.format(module=module, context=f"{module}.get_context('fork')"))
    done = cli("run", main)
    advice = job_of(done)
    assert ("gunicorn" in advice, "lazyaccel" in done.stderr) == (False, False)
    assert job_of(cli("run", *option_in(advice), main)) == "works"
    main.write_text(POOL.format(module=module, context=re.search(r"lazyaccel\S+\(\)", advice)[0]))
    assert job_of(run(main)) == "works"


def test_the_policy_and_trace_give_the_workers_advice(tmp_path):
    source = POOL.format(module="multiprocessing", context="multiprocessing.get_context('fork')")
    (main := tmp_path / "main.py").write_text(source)
    done = cli("trace", "--json", main, env={"LAZYACCEL_ON_FORK": "warn"})
    (fork,) = (json.loads(each) for each in re.findall('{"event": "fork".*', done.stderr))
    assert fork["advice"] == job_of(done)
    assert f"\n{fork['advice']}\n" in done.stderr


def test_a_parent_that_only_asks_is_told_that_run_is_enough(tmp_path, install):
    install(SMALL_TORCH)
    source = POOL.format(module="multiprocessing", context="multiprocessing.get_context('fork')")
    (main := tmp_path / "main.py").write_text(f"import torch; torch.cuda.is_available(){source}")
    assert job_of(run(main, env={"IDLE": 1})).endswith("with `lazyaccel run` is enough.")
    assert job_of(cli("run", main, env={"IDLE": 1})) == "works"
    assert "is enough" not in job_of(cli("run", main))


GUNICORN_SETTINGS = """
import os, threading
def post_worker_init(worker):
    import gpu
    thread = threading.Thread(target=gpu.report)  # as a request would be
    thread.start()
    thread.join()
    os.fork() or os._exit(0)
    if worker.age == 2:
        os.kill(worker.ppid, 15)
"""


@pytest.mark.wheels
def test_gunicorn_drops_preload(tmp_path):
    (tmp_path / "gunicorn.conf.py").write_text(GUNICORN_SETTINGS)
    server = ["run", "-m", "gunicorn", "-w2", "--graceful-timeout=1", "-b", "unix:sock", "gpu:job"]
    assert "Drop gunicorn's --preload" in told_at_boot(cli(*server, "--preload"))
    for done in (cli(*server), cli(*server, "--preload", env={"IDLE": 1})):
        assert (job_of(done), NOTICE in done.stderr) == ("works", False)


CELERY = """
import celery, gpu, os
app = celery.Celery(broker="memory://")
@app.task
def task(server):
    gpu.report()
    os.kill(server, 9)  # An orderly end takes many seconds.
    os._exit(0)
@celery.signals.worker_ready.connect
def ready(**_):
    task.delay(os.getpid())
"""


@pytest.mark.wheels
def test_celery_uses_its_own_setting(tmp_path):
    (tasks := tmp_path / "tasks.py").write_text(CELERY)
    server = ["run", "-m", "celery", "-A", "tasks", "worker", "-c1"]
    advice = told_at_boot(cli(*server))
    assert job_of(cli(*server, *option_in(advice))) == "works"
    tasks.write_text(CELERY + "app.conf." + re.search(r'worker_\w+ = "\w+"', advice)[0])
    done = cli(*server)
    assert (job_of(done), NOTICE in done.stderr) == ("works", False)


RQ = """
import gpu, os, redis, rq, rq.cli, sys
rq.Worker.teardown = lambda worker: os._exit(0)  # Its own can wait for a minute.
for _ in range(2):
    rq.Queue(connection=redis.from_url(sys.argv[3])).enqueue(gpu.report)
rq.cli.main()
"""


@pytest.mark.wheels
def test_rq_takes_another_worker_class(tmp_path):
    if not shutil.which("redis-server"):
        pytest.skip("needs redis-server")
    url = "unix:///proc/self/cwd/redis.sock"  # A socket's path must be short.
    command = ["redis-server", "--port", "0", "--unixsocket", "redis.sock", "--save", ""]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as redis:
        try:
            while redis.poll() is None and not (tmp_path / "redis.sock").exists():
                time.sleep(0.01)
            server = ["run", "-c", RQ, "worker", "--url", url, "--burst"]
            advice = told_at_boot(cli(*server))
            simple, spawning = (cli(*server, *each.split()) for each in advice.split("`")[1::2])
            assert (job_of(simple), job_of(spawning)) == ("works", "works")
        finally:
            redis.kill()


@pytest.mark.wheels
def test_a_notebook_takes_workers_from_get_context():
    cell = "with {}.Pool(1) as pool: result = pool.apply(work)"
    cells = [
        "import gpu, lazyaccel, multiprocessing\ndef work(): return gpu.job()",
        cell.format("multiprocessing.get_context('fork')"),
        cell.format("lazyaccel.get_context()"),
    ]
    _, advice, outcome = map(json.loads, run(program("notebook"), *cells).stdout.splitlines())
    assert re.search(r"Restart the kernel.*lazyaccel.get_context\(\)", advice)
    assert outcome == "'works'"
