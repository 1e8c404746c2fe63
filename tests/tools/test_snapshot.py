import codecs
import functools
import json
import os
import re
import sys
import uuid

import pytest

import lazyaccel
from lazyaccel._child import ask
from lazyaccel._host import files
from lazyaccel._tools.snapshots import _anonymize, recording, settable_names, take
from lazyaccel.cli import main
from lazyaccel.testing import simulate
from support import needs, nvml
from support.machine import H100, gpu_address, gpu_uuid
from support.running import cli, shown

IDS = re.compile(r"(?<=GPU-|MIG-)[0-9a-fA-F-]+")
TWO_GPUS = {
    "files": dict.fromkeys(["proc/driver/nvidia/params", "dev/nvidia0", "dev/nvidia1"], ""),
    "builds": {"torch": {"cuda": None}},
}
NVML = "lazyaccel._backends.cuda._in_child:ask_nvml"


@pytest.fixture
def here(capsys):
    """Run the command line in this process, which may be root's. Gives (code, stdout, stderr)."""

    def run(*arguments):
        return main(list(map(str, arguments))), *capsys.readouterr()

    return run


@pytest.fixture
def saved(tmp_path):
    def save(content):
        path = tmp_path / "snapshot.json"
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return path

    return save


@pytest.fixture
def round_trip(here, tmp_path, monkeypatch):
    """Take a snapshot as a plain user, and check that it answers as the machine did."""

    def check(env=None):
        path = tmp_path / "taken.json"
        done = cli("snapshot", "-o", path, env=env)
        assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
        live = {command: cli(*command, env=env) for command in [("--json",), ("doctor", "--json")]}
        monkeypatch.setenv("LAZYACCEL_ROOT", str(tmp_path / "elsewhere"))
        monkeypatch.setattr(sys, "executable", "")  # No child can start.
        for command, done in live.items():
            code, out, _ = here("--from", path, *command)
            assert (code, comparable(out)) == (done.returncode, comparable(done.stdout))
        return path.read_text(), json.loads(here("--from", path, "--json")[1])

    return check


def comparable(text):
    for home in _anonymize._home_folders():
        text = text.replace(home, "/home/USER")
    return IDS.sub("ID", text)


def of(report, backend):
    return next(each for each in report["backends"] if each["backend"] == backend)


def indices(backend):
    return [device.index for device in lazyaccel.devices(backend, visible=False)]


# Taking and replaying


@pytest.mark.slow
@pytest.mark.usefixtures("stand_in_nvml")
def test_a_slurm_job_replays_with_its_denied_nodes_details_mask_and_builds(
    machine, install, round_trip, stand_in_calls
):
    machine.nvidia(4).deny("dev/nvidia0")
    site = install({"torch/__init__.py": "", "torch/version.py": "cuda = '12.8'\n"})
    mask = f"{gpu_uuid(3)[:9]},{gpu_uuid(1)}"
    text, report = round_trip(
        {**nvml.reporting(*map(nvml.gpu, (1, 2, 3))), "CUDA_VISIBLE_DEVICES": mask}
    )
    found = of(report, "cuda")["devices"]
    assert [(d["index"], d["pci_address"], d["arch"]) for d in found] == [
        (index, gpu_address(number), "sm_90") for index, number in [(1, 1), (None, 2), (0, 3)]
    ]
    assert not any(gpu_uuid(number)[4:12] in text for number in range(4))
    assert all(uuid.UUID(device["uuid"][4:]) for device in found)
    (site / "torch/version.py").write_text("cuda = None\n")
    calls = stand_in_calls()
    with simulate(json.loads(text)):
        assert lazyaccel.current(package="torch") == "cuda"
        assert lazyaccel.devices()[0].memory == nvml.MEMORY
    assert stand_in_calls() == calls != []


@pytest.mark.slow
@pytest.mark.usefixtures("stand_in_nvml")
def test_mig_instances_keep_their_place_in_a_mask(machine, round_trip):
    machine.nvidia(1).write("dev/nvidia-caps/nvidia-cap12")
    uuids = [gpu_uuid(number).replace("GPU", "MIG") for number in (7, 8)]
    devices = nvml.reporting(nvml.gpu(0, kind="mig"), *map(nvml.instance, uuids, (1, 2)))
    text, report = round_trip({**devices, "CUDA_VISIBLE_DEVICES": uuids[1]})
    assert [device["index"] for device in of(report, "cuda")["devices"]] == [None, 0]
    assert not any(each[4:12] in text for each in uuids)


@pytest.mark.slow
@pytest.mark.usefixtures("stand_in_nvml")
def test_a_crashed_child_replays(machine, round_trip):
    machine.write("dev/dxg")
    _, report = round_trip({"STAND_IN_NVML_INIT": "crash"})
    assert "was killed by" in of(report, "cuda")["reason"]


@pytest.mark.slow
@needs.posix
def test_a_link_and_a_nodes_mode_replay(machine, round_trip):
    machine.pci("0000:03:00.0", 0x1002, 0x74A1, driver="vfio-pci")
    machine.nvidia(1).deny("dev/nvidiactl")
    _, report = round_trip()
    assert of(report, "cuda")["state"] == "denied"
    assert "bound to vfio-pci" in of(report, "rocm")["reason"]


@pytest.mark.usefixtures("pocl")
def test_this_very_machine_replays_with_its_pocl(round_trip):
    text, report = round_trip()
    assert [device["kind"] for device in of(report, "opencl")["devices"]] == ["cpu"]
    assert "OCL_ICD_VENDORS" in json.loads(text)["env"]


@pytest.mark.parametrize(
    "backend", ["cuda", "rocm", "xpu", "hpu", "npu", "neuron", "tpu", "mps", "opencl"]
)
def test_every_backend_survives_a_snapshot(backend, here):
    with simulate(**{backend: 1 if backend == "mps" else 4}, built=[backend]):
        before, snapshot = here("--json"), json.loads(here("snapshot")[1])
    with simulate(snapshot):
        assert comparable(here("--json")[1]) == comparable(before[1])
        assert (lazyaccel.current(), here("doctor")[0]) == (backend, 0)


def test_a_windows_snapshot_replays_anywhere():
    gpu = {"name": H100, "uuid": gpu_uuid(0), "memory": 1, "capability": [9, 0]}
    gpu |= dict.fromkeys(["pci_address", "minor", "instances"])
    answer = {"driver_version": "581.15", "gpus": [gpu], "unreachable": []}
    windows = {"platform": "win32", "files": {}, "answers": {NVML: {"value": answer}}}
    with simulate({**windows, "facts": {"cuda.has_windows_nvml": True}}):
        again = take()
    with simulate(again):
        assert [device.arch for device in lazyaccel.devices("cuda")] == ["sm_90"]


def test_a_fact_is_recorded_and_then_not_looked_up_again():
    truth = ["recorded"]
    fact = functools.partial(files.fact, "test.fact", lambda: list(truth))
    with simulate(), recording() as recorder:
        fact()
    truth[0] = "live"
    with simulate(recorder.notes()):
        assert fact() == ["recorded"]
    assert fact() == ["live"]


def test_a_replay_starts_no_child():
    with simulate():
        assert ask("key", "os:getpid").failure == "was not asked when this snapshot was taken"
    assert ask("key", "os:getpid").value > 0


def test_links_are_followed_as_the_kernel_would():
    tree = {
        "files": {"sys/devices/a/b/vendor": "0x10de\n"},
        "links": {"sys/bus/b": "../devices/a/b", "sys/devices/a/b/up": "..", "sys/gone": "nowhere"},
    }
    with simulate(tree):
        assert files.read("/sys/bus/b/up/b/vendor") == "0x10de"
        assert files.names("/sys/bus/b/..") == ["b"]
        assert files.link_name("/sys/bus/b") == "b"
        assert files.link_name("/sys/bus/b/vendor") is files.read("/sys/bus/b") is None
        assert (files.exists("/sys/gone"), files.link_name("/sys/gone")) == (False, "nowhere")


@needs.posix
def test_a_plain_root_loads_none_of_this(machine):
    machine.nvidia(2)
    modules = shown("import lazyaccel; lazyaccel.current(among=['cuda']); show([*sys.modules])")
    assert [name for name in modules if "replay" in name or "simulate" in name] == []


# What is taken out


@pytest.mark.parametrize(
    ("backend", "variable", "spell", "count"),
    [
        ("cuda", "CUDA_VISIBLE_DEVICES", lambda u: f"{u[5][:9]},{u[2]}", 2),
        ("cuda", "CUDA_VISIBLE_DEVICES", lambda u: f"{u[1]},{gpu_uuid(99)},{u[2]}", 1),
        ("cuda", "CUDA_VISIBLE_DEVICES", lambda u: ",".join(each[:5] for each in u), None),
        ("rocm", "ROCR_VISIBLE_DEVICES", lambda u: f"{u[7][:10].upper()},{u[0]}", 2),
        ("rocm", "HIP_VISIBLE_DEVICES", lambda u: f"{u[3]},{u[4].upper()},{u[5]}", 1),
    ],
    ids=["prefix", "unknown", "ambiguous", "decimal-id", "wrong-case"],
)
def test_a_mask_picks_the_same_devices_among_the_new_uuids(backend, variable, spell, count):
    with simulate(**{backend: 20}):
        uuids = [device.uuid for device in lazyaccel.devices(backend)]
        os.environ[variable] = spell(uuids)
        assert count in (None, lazyaccel.device_count(backend))
        before, snapshot = indices(backend), take()
    with simulate(snapshot):
        assert indices(backend) == before
        new = {device.uuid for device in lazyaccel.devices(backend, visible=False)}
    assert len(new) == 20
    assert new.isdisjoint(uuids)
    text = json.dumps(snapshot).lower()
    assert not any(each[4:] in text or str(int(each[-12:], 16)) in text for each in uuids)


@pytest.fixture
def identity(monkeypatch, tmp_path):
    def become(name, host):
        monkeypatch.setenv("LOGNAME", name)
        monkeypatch.setattr("socket.gethostname", lambda: host)
        for variable in ("HOME", "USERPROFILE"):
            monkeypatch.setenv(variable, str(tmp_path / "u/p1234"))
        return tmp_path / "u/p1234"

    return become


@pytest.mark.slow
def test_no_user_or_host_is_named(identity):
    home = identity("mwilson", "trainbox7.corp.example")
    error = rf"{home}/x.so, /scratch/mwilson/x, /home/jdoe/x, C:\Users\jdoe\x on trainbox7"
    machine = {
        "files": {
            "dev/dxg": "",
            "dev/trainbox7-vg/swap": "",
            "dev/unrelated": "",
            "proc/driver/nvidia/version": "NVRM version: 570.1  Build  (dvs-builder@U16-I3-B03)",
        },
        "answers": {NVML: {"failure": f"raised OSError: {error}"}},
    }
    env = {"OCL_ICD_VENDORS": "/mnt/trainbox7.corp.example/icd", "API_TOKEN": "hunter2"}
    with simulate(machine, env=env):
        text = json.dumps(take())
    with simulate({"files": {**machine["files"], "dev/nvidia0": ""}}):
        text += json.dumps(take())
    secrets = "mwilson trainbox corp p1234 jdoe dvs-builder U16 hunter2 unrelated"
    assert [word for word in secrets.split() if word in text] == []
    assert "/home/USER/x.so, /scratch/USER/x" in text
    assert "570.1  Build  (USER@HOST)" in text


@pytest.mark.parametrize("name", ["nvidia", "gpu", "0", "available", "Model", "simd", "torch"])
def test_a_name_that_the_machine_uses_too_changes_no_answer(identity, here, name):
    identity(name, name)
    with simulate(cuda=2, rocm=2, opencl=1, built=["cuda"]):
        before, snapshot = here("--json")[1], take()
    with simulate(snapshot):
        assert comparable(here("--json")[1]) == comparable(before)


# A stranger's file

PRETTY = json.dumps(TWO_GPUS, indent=1)


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(codecs.BOM_UTF8 + PRETTY.encode(), id="bom"),
        pytest.param(PRETTY.replace("\n", "\r\n").encode(), id="crlf"),
        pytest.param(PRETTY.encode("utf-16"), id="powershell"),
        pytest.param(f"\r\n```json\r\n{PRETTY}\r\n```\r\n".encode(), id="fenced"),
    ],
)
def test_a_paste_changes_nothing(here, saved, data):
    assert here("--from", saved(data), "count") == (0, "2\n", "")


def tree(**parts):
    return {"files": {}, **parts}


REFUSED = {
    "dot-dot": (tree(files={"dev/../../x": ""}), "leaves the snapshot's root"),
    "absolute": (tree(files={"/etc/x": ""}), "leaves the snapshot's root"),
    "drive": (tree(files={"C:/x": ""}), "leaves the snapshot's root"),
    "backslash": (tree(files={"a\\..\\..\\x": ""}), "leaves the snapshot's root"),
    "denied": (tree(denied=["../x"]), "leaves the snapshot's root"),
    "link-name": (tree(links={"../x": "y"}), "leaves the snapshot's root"),
    "link-absolute": (tree(links={"dev": "/dev"}), "link 'dev' to '/dev' leaves"),
    "link-up": (tree(links={"a/b": "../../etc"}), "link 'a/b' to '../../etc' leaves"),
    "link-by-link": (tree(links={"a/b": "..", "c": "a/b/.."}), "link 'c' to 'a/b/..' leaves"),
    "link-under-link": (tree(links={"a": ".", "a/b": "../x"}), "link 'a/b' to '../x' may leave"),
    "link-loop": (tree(links={"a": "b", "b": "a"}), "more than 16 links"),
    "nul": (tree(files={"a\0": ""}), "not a valid path"),
    "empty-part": (tree(files={"a//b": ""}), "empty"),
    "deep-path": (tree(files={"a/" * 40 + "b": ""}), "32 parts"),
    "large-file": (tree(files={"a": "x" * 70_000}), "at most 65536 characters"),
    "many-paths": (tree(present=list(map(str, range(20_001)))), "at most 20000 paths"),
    "many-links": (tree(links=dict.fromkeys(map(str, range(5001)), "a")), "5000 links"),
    "large": (b" " * (9 << 20), "at most 8 MiB"),
    "nested": (b"[" * 200_000, "nested too deeply"),
    "empty": (b"", "it is empty"),
    "cut-short": (PRETTY[:40].encode(), "not JSON"),
    "binary": (b"\x89PNG\r\n", "not UTF-8"),
    "repeated": (b'{"files": {"a": "", "a": "1"}}', "gives 'a' twice"),
    "list": ([], "not a snapshot"),
    "the-report": ({"current": None, "backends": []}, "not a snapshot"),
    "newer": (tree(version=2), "version 2, and this lazyaccel reads version 1"),
    "version-type": (tree(version="1"), '"version" must be a number'),
    "file-type": (tree(files={"a": 1}), "'a' must be text"),
    "build-type": (tree(builds={"torch": ["cuda"]}), "'torch' must be an object"),
    "answer-type": (tree(answers={NVML: 1}), 'a "value" or a "failure"'),
    "huge-number": (tree(facts={"a": 1 << 99}), "modest"),
    "env-nul": (tree(env={"CUDA_VISIBLE_DEVICES": "\0"}), "no NUL"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_bad_file_gets_a_clear_refusal(here, saved, case):
    content, message = REFUSED[case]
    code, out, error = here("--from", path := saved(content))
    assert (code, out) == (2, "")
    assert error.startswith(f"lazyaccel: {path}: ")
    assert message in error
    assert error.count("\n") == 1


def test_an_answer_of_the_wrong_shape_is_no_traceback(here, saved):
    answer = {"devices": [{"memory": "lots"}], "driver_version": None}
    snapshot = tree(
        facts={"opencl.drivers": ["x"]},
        modules={"pyopencl": True},
        answers={"lazyaccel._backends.opencl._runtime:list_devices": {"value": answer}},
    )
    code, _, error = here("--from", saved(snapshot))
    assert code == 2
    assert "this lazyaccel cannot use" in error


@pytest.mark.parametrize("command", [[], ["--json"], ["doctor"], ["snapshot"]], ids=str)
def test_its_text_cannot_drive_the_terminal(here, saved, command):
    text = "\x1b]0;title\x07\x9b2J\r\u202e\ud800"
    gpu = f"proc/driver/nvidia/gpus/{text}/information"
    snapshot = tree(
        files={gpu: f"Model: a{text}\nDevice Minor: 0", "dev/nvidia0": ""},
        env={"CUDA_VISIBLE_DEVICES": f"0,{text[:-1]}"},
    )
    for content in (snapshot, tree(files={f"../{text}": ""})):
        _, out, error = here("--from", saved(content), *command)
        assert "]0;title" in out + error
        assert (out + error).replace("\n", "").isprintable()


def test_it_sets_no_variable_that_loads_code():
    loaders = (
        "LD_PRELOAD LD_LIBRARY_PATH PYTHONPATH PATH OCL_ICD_FILENAMES OCL_ICD_VENDORS POCL_DEVICES "
        "OPENCL_VENDOR_PATH ZE_ENABLE_ALT_DRIVERS TPU_LIBRARY_PATH CUDA_INJECTION64_PATH"
    )
    env = dict.fromkeys([*loaders.split(), "LAZYACCEL_ROOT", "CUDA_VISIBLE_DEVICES"], "planted")
    with simulate(tree(env=env)):
        assert [name for name in env if os.environ.get(name) == "planted"] == [
            "CUDA_VISIBLE_DEVICES"
        ]


def test_the_settings_that_it_may_set_are_known_to_load_nothing():
    # Before adding one here, make sure that no value of it can name a library or a program.
    assert {name for name in settable_names() if "VISIBLE" not in name} == {
        "CUDA_DEVICE_ORDER",
        "HLS_MODULE_ID",
        "HSA_ENABLE_DXG_DETECTION",
        "HSA_OVERRIDE_GFX_VERSION",
        "LAZYACCEL_BACKEND",
        "NEURON_LOGICAL_NC_CONFIG",
        "NEURON_RT_NUM_CORES",
        "ONEAPI_DEVICE_SELECTOR",
        "SYCL_DEVICE_ALLOWLIST",
        "ZE_AFFINITY_MASK",
        "ZE_ENABLE_PCI_ID_DEVICE_ORDER",
        "ZE_FLAT_DEVICE_HIERARCHY",
    }


# The command line


def test_from_reads_standard_input():
    assert cli("--from", "-", "count", input=PRETTY).stdout == "2\n"


def test_the_shells_mask_does_not_apply_but_an_option_does(here, saved, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    path = saved(TWO_GPUS)
    code, out, error = here("count", "--from", path)
    assert (code, out) == (0, "2\n")
    assert "this shell's CUDA_VISIBLE_DEVICES does not apply" in error
    masks = ["--mask", "CUDA_VISIBLE_DEVICES=1", "count", "--mask", "CUDA_DEVICE_ORDER=PCI_BUS_ID"]
    assert here("--from", path, *masks) == (0, "1\n", "")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--from x verify", "`verify` works on the real machine"),
        ("--from x exec -- true", "`exec` works on the real machine"),
        ("--from x trace a.py", "`trace` works on the real machine"),
        ("--from x check-import os", "`check-import` works on the real machine"),
        ("--from missing.json", "cannot read the snapshot missing.json: No such file"),
        ("--from .", "cannot read the snapshot ."),
        ("--from x --mask LD_PRELOAD=x", "choose NAME from"),
        ("--from x --mask CUDA_VISIBLE_DEVICES", "takes NAME=VALUE"),
        ("--mask CUDA_VISIBLE_DEVICES=0", "--mask goes with --from"),
        ("snapshot -o no/such/folder", "cannot write the snapshot to no/such/folder"),
    ],
)
@pytest.mark.usefixtures("machine")
def test_bad_usage(here, arguments, message):
    code, out, error = here(*arguments.split())
    assert (code, out) == (2, "")
    assert message in error


def test_a_replay_takes_nothing_from_the_machine_that_reads_it(install):
    install({"torch/__init__.py": "", "torch/version.py": "cuda = '12.8'", "torch_npu.py": ""})
    with simulate({"files": TWO_GPUS["files"], "left_open": ["builds", "modules", "facts"]}):
        assert (lazyaccel.builds("torch"), lazyaccel.current()) == ((), None)
        assert files.fact("acme.kernel", lambda: "the reader's") is None
    with simulate(TWO_GPUS):
        assert [build.backend for build in lazyaccel.builds("torch")] == ["cuda"]
    with simulate(cuda=2):  # A model has the reader's packages.
        assert [build.backend for build in lazyaccel.builds("torch")] == ["cuda", "npu"]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"peers": [7]}, "['gpus'][1]['peers'][0]"),
        ({"colour": "green"}, "['gpus'][1]['colour']"),
        ({"capability": [9, 0, 0]}, "['gpus'][1]['capability']"),
        ({"minor": ...}, "['gpus'][1]['minor']"),
    ],
)
def test_a_refusal_names_the_key(change, named):
    with simulate(cuda=2, built=[]):
        snapshot = take()
    gpus = snapshot["answers"][NVML]["value"]["gpus"]
    gpus[1] = {key: value for key, value in (gpus[1] | change).items() if value is not ...}
    with pytest.raises(ValueError, match=re.escape(f"{NVML!r}{named}:")), simulate(snapshot):
        pass


def test_wide_cpu_lists_are_shared_and_too_many_are_refused():
    def machine(gpus, cpus):
        nodes = {f"dev/nvidia{number}": "" for number in range(gpus)}
        return {
            "files": {**TWO_GPUS["files"], **nodes, "sys/devices/system/node/node0/cpulist": cpus}
        }

    with simulate(machine(64, "0-8191")):
        first, *_, last = lazyaccel.devices("cuda", details=False)
        assert (len(first.cpus), first.cpus is last.cpus) == (8192, True)
    with pytest.raises(ValueError, match="node0/cpulist"), simulate(machine(200, "0-65535")):
        pass
    linked = machine(200, "0")
    del linked["files"][path := "sys/devices/system/node/node0/cpulist"]
    linked["files"][path.replace("cpulist", "wide")] = "0-65535"
    with (
        pytest.raises(ValueError, match="node0/wide"),
        simulate({**linked, "links": {path: "wide"}}),
    ):
        pass
