"""Real models under real servers, on modelled GPUs: the example, and each program in serving.md."""

import json
import os
import re
import shlex
import shutil
import sys
import time
from collections import Counter
from functools import cache

import pytest

from support import running
from support.running import HOME, cli, program, run
from support.serving import PATIENCE, connect, post, serving

pytestmark = [pytest.mark.wheels, pytest.mark.timeout(900)]

PAGE = (HOME / "docs/serving.md").read_text(encoding="utf-8")
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
RESNET = "timm/resnet18.a1_in1k"
# The page's model also says who answered.
TELL = """
import os, torch
def embed(text, embed=embed):
    return [len(embed(text)), os.getpid(), str(torch.cuda.get_device_properties(0).uuid)]
"""


@cache
def download(name):
    """Puts a model in Hugging Face's cache, and returns why it could not."""
    from huggingface_hub import snapshot_download

    try:
        snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    except Exception as error:  # Each of its HTTP libraries has errors of its own.
        return f"needs to download {name}: {type(error).__name__}"
    return None


def need(*names):
    for reason in filter(None, map(download, names)):
        pytest.skip(reason)


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch, on_gpu):
    from huggingface_hub.constants import HF_HUB_CACHE

    on_gpu("H100", "H100")
    need(EMBEDDER)
    for code, name in re.findall(r"^```python3\n(# (\S+)\n.*?)^```", PAGE, re.M | re.S):
        (tmp_path / name).write_text(code + TELL * (name == "model.py"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_RUNTIME_DIR", raising=False)  # gunicorn's control socket
    monkeypatch.setenv("HF_HUB_CACHE", HF_HUB_CACHE)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("LAZYACCEL_TIMEOUT", "120")


@pytest.fixture
def redis(tmp_path):
    if not shutil.which("redis-server"):
        pytest.skip("needs redis-server")
    command = ["redis-server", "--port", "0", "--unixsocket", "redis.sock", "--save", ""]
    with serving(command, "redis.log") as server:
        connect(server, "redis.sock").close()
        yield tmp_path / "redis.sock"


def as_on_the_page(name, *options):
    (command,) = re.findall(rf"^lazyaccel run --claim {name} .*", PAGE, re.M)
    return serving([*running.on_model, *shlex.split(command), *options], "log")


def ask_a_queue(client):
    done = run("-c", client, timeout=PATIENCE + 60)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def answers_of_two_workers(server):
    """A request may fail at first, while the server's other processes start."""
    answers, deadline = [], time.monotonic() + PATIENCE
    while len({pid for _, pid, _ in answers}) < 2:
        status, body = post(connect(server, "http.sock"))
        assert time.monotonic() < deadline, body
        answers += [json.loads(body)] if status == 200 else []
    return answers


def assert_spread(answers, per_gpu):
    assert {size for size, _, _ in answers} == {384}
    assert list(Counter({pid: gpu for _, pid, gpu in answers}.values()).values()) == [per_gpu] * 2


@pytest.mark.parametrize("prefix", [[], ["lazyaccel", "run"]], ids=["plain", "cured"])
def test_the_example_fails_until_it_has_the_prefix(prefix, tmp_path):
    options = ["--pythonpath", HOME, "--bind", "unix:http.sock", "--timeout", str(PATIENCE)]
    command = [*prefix, "gunicorn", "--preload", *options, "examples.service:application"]
    with serving([*running.on_model, *command], "log") as server:
        status, body = post(connect(server, "http.sock"))
    is_refused = "Cannot re-initialize CUDA in forked subprocess" in (tmp_path / "log").read_text()
    assert (status, is_refused) == ((200, False) if prefix else (500, True))
    if prefix:
        answer = json.loads(body)
        assert (answer["device"], len(answer["embedding"])) == ("cuda:0", 384)


def test_pipelines_timm_and_sentence_transformers_under_pool_and_datasets_map():
    need(CLASSIFIER, RESNET)
    names = EMBEDDER, CLASSIFIER, RESNET.removeprefix("timm/")
    done = cli("run", program("real_models"), *names, timeout=800)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {
        "pool": ["cuda:0 384", "cuda:0 ['label', 'score']", "cuda:0 torch.float16", "cuda:0 1000"],
        "map": ["cuda:0 384"] * 2,
        "is_safe": True,
    }


@pytest.mark.full
def test_gunicorn_with_workers_that_warm_up(tmp_path):
    hook = "def post_worker_init(worker):\n    import model\n    model.embed('Warm up')"
    (tmp_path / "gunicorn.conf.py").write_text(hook)
    options = ["--bind", "unix:http.sock", "--timeout", str(PATIENCE)]
    with as_on_the_page("gunicorn", *options) as server:
        # A worker waits for the request on the connection that it took, so each takes one.
        connections = [connect(server, "http.sock") for _ in range(4)]
        assert_spread([json.loads(post(each)[1]) for each in reversed(connections)], per_gpu=2)


DIRTY = f"""
import json, gunicorn.dirty, model

class Model(gunicorn.dirty.DirtyApp):
    embed = staticmethod(model.embed)

def application(environ, start_response):
    answer = gunicorn.dirty.get_dirty_client({PATIENCE}).execute("wsgi:Model", "embed", "Some text")
    start_response("200 OK", [])
    return [json.dumps(answer).encode()]
"""


@pytest.mark.full
def test_only_gunicorns_dirty_workers_claim_if_they_run_the_model(tmp_path, monkeypatch):
    (tmp_path / "wsgi.py").write_text(DIRTY)
    monkeypatch.setenv("TMPDIR", str(tmp_path.parent))  # for the dirty workers' sockets
    options = f"--bind unix:http.sock --timeout {PATIENCE} --dirty-timeout {PATIENCE}"
    options += " --dirty-app wsgi:Model --dirty-workers 2"
    with as_on_the_page("gunicorn", *options.split()) as server:
        assert_spread(answers_of_two_workers(server), per_gpu=1)


@pytest.mark.full
def test_uvicorn():
    options = ["--uds", "http.sock", "--timeout-worker-healthcheck", str(PATIENCE)]
    with as_on_the_page("uvicorn", *options) as server:
        assert_spread(answers_of_two_workers(server), per_gpu=1)


def test_celery(redis, monkeypatch):
    monkeypatch.setenv("BROKER_URL", url := f"redis+socket://{redis}")
    client = f"""
import json, celery
app, answers = celery.Celery(broker={url!r}, backend={url!r}), []
while len({{pid for _, pid, _ in answers}}) < 2:
    results = [app.send_task("embed", ["Some text"]) for _ in range(2)]
    answers += [each.get({PATIENCE}) for each in results]
print(json.dumps(answers))
"""
    with as_on_the_page("celery"):
        assert_spread(ask_a_queue(client), per_gpu=1)


@pytest.mark.full
@pytest.mark.parametrize(("options", "processes"), [((), 2), (("-w", "rq.SimpleWorker"), 1)])
def test_rq(redis, monkeypatch, options, processes):
    monkeypatch.setenv("BROKER_URL", url := f"unix://{redis}")
    client = f"""
import json, redis, rq
connection = redis.Redis.from_url({url!r}, socket_timeout=None)
queue = rq.Queue(connection=connection, default_timeout={PATIENCE})
results = [queue.enqueue("model.embed", "Some text").latest_result({PATIENCE}) for _ in range(2)]
print(json.dumps([each.return_value or each.exc_string for each in results]))
"""
    with as_on_the_page("rq", *options):
        answers = ask_a_queue(client)
    assert [answer[0] for answer in answers] == [384, 384], answers
    assert len({pid for _, pid, _ in answers}) == processes


NOTEBOOK = """
import lazyaccel; lazyaccel.defer()
import accelerate, torch
torch.cuda.get_device_name()

def train():
    import bitsandbytes
    model = torch.nn.Linear(2, 2).to(f"cuda:{os.environ['LOCAL_RANK']}")
    os.write(1, f"used {model(model.bias).device}\\n".encode())

accelerate.notebook_launcher(train, num_processes=2)
import bitsandbytes
accelerate.notebook_launcher(train, num_processes=2)
"""


@pytest.mark.full
def test_accelerates_notebook_launcher():
    # The launcher listens on every address, so it gets a network of its own.
    under = running.unshared("true")
    under = [under[0], "-n", *under[1:4], 'ip link set lo up && exec "$@"', "sh"]
    if not shutil.which("ip"):
        pytest.skip("needs ip, from iproute2")
    done = run("-c", f"import os{NOTEBOOK}", under=under, timeout=800)
    assert sorted(re.findall("used (.*)", done.stdout)) == ["cuda:0", "cuda:1"], done.stderr
    assert "Please keep these imports inside your training function" in done.stderr
