"""`defer(claim=True)` and `lazyaccel run --claim`, with NVIDIA's libcuda on two modelled GPUs."""

import collections
import contextlib
import os
import signal
import subprocess
import sys

import pytest

from support import needs
from support.children import is_running, until
from support.running import cli, shown

pytestmark = [needs.linux, needs.cuda_python]

# Each gives the UUIDs of the GPUs that a process has once it starts the driver.
SEEN = """
import os, uuid
from cuda.bindings import driver
def gpus():
    assert driver.cuInit(0) == (0,)
    count = driver.cuDeviceGetCount()[1]
    return [str(uuid.UUID(bytes=driver.cuDeviceGetUuid(n)[1].bytes)) for n in range(count)]
"""
NATIVE = """
import ctypes, os, uuid
def gpus():
    cuda, count, raw = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.create_string_buffer(16)
    cuda.cuInit(0), cuda.cuDeviceGetCount(ctypes.byref(count))
    named = (cuda.cuDeviceGetUuid(raw, number) or raw.raw for number in range(count.value))
    return [str(uuid.UUID(bytes=each)) for each in named]
"""
DEFER = "import lazyaccel; lazyaccel.defer(claim=True)"
FOUR_WORKERS = """
def work(results, barrier):
    results.put(gpus()), barrier.wait(100)
def four_workers(method):
    import multiprocessing
    context = multiprocessing.get_context(method)
    results, barrier = context.SimpleQueue(), context.Barrier(4)
    workers = [context.Process(target=work, args=(results, barrier)) for _ in range(4)]
    [worker.start() for worker in workers], [worker.join() for worker in workers]
    assert [worker.exitcode for worker in workers] == [0] * 4
    return [results.get() for _ in workers]
"""


@pytest.fixture(autouse=True)
def two_gpus(on_gpu, monkeypatch, tmp_path):
    monkeypatch.setenv("LAZYACCEL_CLAIM_FILE", str(tmp_path / "claims"))
    return on_gpu("H100", "H100")


def shares(workers):
    """How many workers each GPU has. Every worker must see exactly one."""
    return sorted(collections.Counter(gpu for (gpu,) in workers).values())


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.parametrize(
    "source",
    [
        pytest.param(SEEN, id="a parent that starts nothing"),
        pytest.param(f"{SEEN}driver.cuCtxGetCurrent()", id="a call that starts nothing"),
        pytest.param("from llama_cpp import gpus", id="a package that starts it natively"),
    ],
)
def test_four_workers_get_two_gpus_evenly(source, method, install):
    main = f"if __name__ == '__main__': print(*(g for (g,) in four_workers({method!r})))"
    site = install({"llama_cpp.py": NATIVE, "main.py": f"{source}\n{FOUR_WORKERS}\n{main}"})
    done = cli("run", "--claim", site / "main.py")
    assert (shares(zip(done.stdout.split())), done.stderr) == ([2, 2], "")


@pytest.mark.slow
def test_the_children_of_a_process_that_has_started_keep_its_gpu(install):
    main = "if __name__ == '__main__': print(*gpus(), *(g for (g,) in four_workers('spawn')))"
    site = install({"main.py": f"{SEEN}\n{FOUR_WORKERS}\n{main}"})
    assert shares(zip(cli("run", "--claim", site / "main.py").stdout.split())) == [5]


def test_a_package_that_starts_the_runtime_as_it_is_imported(install):
    install({"paddle.py": f"{NATIVE}\nseen = gpus()"})
    assert len(shown(DEFER, "import paddle; show(paddle.seen)")) == 1


def test_a_package_that_is_missing_or_only_looked_for_claims_nothing(install):
    install({"paddle.py": NATIVE})
    code = """
        import contextlib, importlib.util
        with contextlib.suppress(ImportError):
            import tensorrt
        show([bool(importlib.util.find_spec("paddle")), len(gpus())])
    """
    assert shown(DEFER, NATIVE, code) == [True, 2]


@pytest.mark.parametrize("source", [SEEN, "from llama_cpp import gpus"], ids=["seen", "native"])
def test_the_start_of_another_runtime_is_no_reason_not_to_claim(source, install, pocl):
    install({"llama_cpp.py": NATIVE})
    other = "import pyopencl; pyopencl.create_some_context(interactive=False)"
    first = f"{other}\nassert not lazyaccel.is_fork_safe()"
    assert len(shown("import lazyaccel", first, DEFER, source, "show(gpus())")) == 1


def test_init_claims_too():
    code = "lazyaccel.init('cuda'); show(gpus())"
    assert len(shown("import warnings; warnings.simplefilter('error')", DEFER, NATIVE, code)) == 1


def test_devices_that_the_program_has_claimed_stay_its_own():
    assert len(shown(DEFER, "lazyaccel.claim(2)", SEEN, "show(gpus())")) == 2


def test_a_claim_that_fails_stops_each_attempt_to_start(tmp_path):
    code = """
        def attempt():
            try:
                return gpus()
            except lazyaccel.LazyAccelError as error:
                return str(error)
        failures = [attempt(), attempt()]
        os.mkdir(os.path.dirname(os.environ["LAZYACCEL_CLAIM_FILE"]))
        show([failures, attempt()])
    """
    failures, gpus = shown(DEFER, SEEN, code, env={"LAZYACCEL_CLAIM_FILE": tmp_path / "no/file"})
    assert all(each.startswith("cannot keep claims") for each in failures)
    assert len(gpus) == 1


def test_a_claim_that_fails_leaves_a_native_package_no_gpu(tmp_path, install):
    install({"llama_cpp.py": NATIVE})
    code = "import llama_cpp; print(llama_cpp.gpus())"
    done = cli("run", "--claim", "-c", code, env={"LAZYACCEL_CLAIM_FILE": tmp_path / "no/file"})
    assert done.stdout == "[]\n"
    assert "gets no GPU: cannot keep claims" in done.stderr


@pytest.mark.wheels
def test_torchs_workers_follow_their_claim_and_not_what_the_parent_was_told():
    code = """
        import torch
        told = [torch.cuda.device_count(), torch.cuda.get_device_name(1)]
        torch.manual_seed(0)
        model = torch.nn.Linear(2, 2).to("cuda:0")
        def gpus():
            assert model.weight.data_ptr() and str(model.weight.device) == "cuda:0"
            properties = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
            return [str(each.uuid) for each in properties]
    """
    count, workers = shown(DEFER, code, FOUR_WORKERS, "show([told[0], four_workers('fork')])")
    assert (count, shares(workers)) == (2, [2, 2])


@pytest.mark.wheels
def test_cupys_workers():
    code = """
        import cupy
        def gpus():
            array, runtime = cupy.empty(4), cupy.cuda.runtime
            return [runtime.deviceGetPCIBusId(n) for n in range(runtime.getDeviceCount())]
    """
    assert shares(shown(DEFER, code, FOUR_WORKERS, "show(four_workers('fork'))")) == [2, 2]


# A worker uses its GPU once the file "go" exists, as if that were its first request.
SERVED = f"""{SEEN}
import threading, time
def report():
    open(f"{{os.getpid()}}.up", "w").close()
    while not os.path.exists("go"):
        time.sleep(0.02)
    with open(f"{{os.getpid()}}.new", "w") as file:
        file.write(" ".join(gpus()))
    os.rename(file.name, f"{{os.getpid()}}.gpu")
def serve(*_, **__):
    threading.Thread(target=report, daemon=True).start()
"""
SERVERS = {
    "gunicorn": (
        "post_worker_init = lambda worker: serve()\ndef app(environ, start_response): ...",
        "-c python:served --preload -w 4 -b unix:socket served:app",
    ),
    "gunicorn, dirty": (
        """
from gunicorn.dirty import DirtyApp
class Model(DirtyApp):
    init = __call__ = serve
def app(environ, start_response): ...""",
        "--preload -w 3 --dirty-workers 4 --dirty-app served:Model -b unix:socket served:app",
    ),
    "uvicorn": (
        "serve()\nasync def app(scope, receive, send): ...",
        "served:app --workers 4 --uds socket --lifespan off --timeout-worker-healthcheck 10",
    ),
    "celery": (
        """
from celery import Celery, signals
app = Celery(broker="filesystem://")
app.conf.broker_transport_options = {"data_folder_in": "queue", "data_folder_out": "queue"}
app.conf.worker_proc_alive_timeout = 100
signals.worker_process_init.connect(serve)""",
        "-A served worker --pool prefork --concurrency 4",
    ),
}


@pytest.mark.wheels
@pytest.mark.parametrize("server", SERVERS)
def test_a_servers_workers_stay_even_through_kills_and_a_reload(server, two_gpus, tmp_path):
    source, options = SERVERS[server]
    (tmp_path / "queue").mkdir()
    (tmp_path / "served.py").write_text(SERVED + source)
    module = server.partition(",")[0]
    run = [sys.executable, "-m", "lazyaccel", "run", "--claim", "-m", module, *options.split()]
    gone = set()

    def four(suffix):
        found = {int(path.stem): path.read_text() for path in tmp_path.glob(f"*.{suffix}")}
        living = {pid: text.split() for pid, text in found.items() if is_running(pid)}
        return len(living) == 4 and gone.isdisjoint(living) and living

    def even_workers():
        until(lambda: four("up"), 120)
        (tmp_path / "go").touch()
        workers = until(lambda: four("gpu"), 120)
        (tmp_path / "go").unlink()
        assert shares(workers.values()) == [2, 2]
        return workers

    env = {**os.environ, "HOME": str(tmp_path)}
    with subprocess.Popen([*two_gpus, *run], cwd=tmp_path, env=env, start_new_session=True) as top:
        try:
            workers = even_workers()
            gone.update(pid for pid in workers if workers[pid] == min(workers.values()))
            for pid in gone:
                os.kill(pid, signal.SIGKILL)
            workers = even_workers()
            # Celery's reload starts the whole program anew, and gunicorn's can lose a dirty worker.
            if server in ("gunicorn", "uvicorn"):
                gone.update(workers)
                top.send_signal(signal.SIGHUP)
                even_workers()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(top.pid, signal.SIGKILL)
