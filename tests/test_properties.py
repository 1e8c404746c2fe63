"""Whatever a mask, a file, a snapshot or a pipe holds, the answers are sound and nothing crashes.

The examples are the same in every run. LAZYACCEL_TEST_FUZZ=20 tries 20 times as many, at random.
"""

import codecs
import copy
import json
import os
import re
import struct
import tempfile
import time
from itertools import product
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import HealthCheck, given, seed, settings, strategies as st

import lazyaccel
from lazyaccel._backends import builds, registry
from lazyaccel._backends.catalogue import CATALOGUE
from lazyaccel._backends.cuda import _libcuda
from lazyaccel._backends.opencl import _scan
from lazyaccel._channel import Channel, ChannelError, Closed, pipe
from lazyaccel._host import memory, pci, process
from lazyaccel._tools import doctor
from lazyaccel._tools.extensions import possible_backends
from lazyaccel._tools.snapshots import _format, take
from lazyaccel._workers import ranks
from lazyaccel.testing import simulate
from support import native, needs
from support.specimens import MACHINES, PACKAGE_FILES, lay_out, sound_answers

pytestmark = pytest.mark.slow

LONGER = int(os.environ.get("LAZYACCEL_TEST_FUZZ", 0))


def examples(count, name=""):
    """`name` gives each case of a parametrized test examples of its own."""
    limits = settings(
        max_examples=count * (LONGER or 1),
        database=None,
        deadline=None,
        suppress_health_check=[*HealthCheck],
    )
    return limits if LONGER else lambda test: seed(name)(limits(test))


# Text that has fooled parsers: digits that int() takes or refuses, and numbers of absurd size.
TRICKY = st.sampled_from(
    [*"0123-+.,:; \t\n\r=#()'\"/\\²٣\x1b\ufffd", "", "-1", "0x", "1_0", "1e3", "9" * 20, "9" * 5000]
)
WORDS = st.one_of(TRICKY, st.integers(0, 300).map(str), st.text(max_size=5))


@st.composite
def damaged(draw, text):
    """`text`, with one value on every line changed, or a few stretches cut, replaced or doubled."""
    if draw(st.booleans()):
        word = draw(WORDS)
        return re.sub(r"[\w.]+(?=\W*$)", lambda _: word, text, flags=re.MULTILINE)[:60_000]
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(text)))
        end = start + draw(st.sampled_from([0, 1, 2, 6, len(text)]))
        text = text[:start] + draw(WORDS | st.just(text[start:end] * 2)) + text[end:]
    return text[:60_000]


def damaged_bytes(text):
    return damaged(text).map(str.encode) | st.binary(max_size=40)


def can_be_a_variable(text):
    return "\0" not in text


def masks(uuids):
    """Mostly well-formed lists, since junk alone never gets past the first entry."""
    index = st.integers(0, 4).map(str)
    uuid = st.builds(lambda text, end: text[:end], st.sampled_from(uuids), st.integers(3, 60))
    spelt = st.builds(
        str.format, st.sampled_from(["{}-{}", "{}.{}", " {}", "0{}", "0x{}", "{}x"]), index, index
    )
    entry = st.one_of(index, index, uuid, spelt, WORDS, st.sampled_from(["*", "gpu", "*.*"]))
    listed = st.one_of(st.lists(each, max_size=4).map(",".join) for each in (index, uuid, entry))
    term = st.builds(
        "{}:{}".format, st.sampled_from(["level_zero", "*", "!*", "opencl", "!level_zero"]), listed
    )
    setting = st.sampled_from(["PCI_BUS_ID", "FLAT", "COMPOSITE", "10.3.0", "default", '"0,1"'])
    selector = st.lists(term, min_size=1, max_size=3).map(";".join)
    return st.one_of(listed, listed, listed, selector, setting).filter(can_be_a_variable)


def variables_of(name):
    backend = registry.get(name)
    return backend.masks + (backend.settings if name != "opencl" else ())


def environments(name, uuids=()):
    if not variables_of(name):
        return st.just({})
    values = masks([*uuids, "GPU-00000000"])
    return st.dictionaries(st.sampled_from(variables_of(name)), values, max_size=2)


def test_every_backend_with_files_or_masks_has_a_specimen():
    assert {backend for backend, _ in MACHINES.values()} == set(CATALOGUE) - {"mtia"}
    assert not registry.get("mtia").masks


@pytest.mark.parametrize("name", [name for name in MACHINES if variables_of(MACHINES[name][0])])
def test_any_mask_shows_distinct_real_devices(name):
    backend, snapshot = MACHINES[name]

    @examples(25, name)
    @given(st.data())
    def check(data):
        with mock.patch.dict(os.environ, data.draw(strategy)):
            *_, visible = sound_answers(backend)
            if visible:
                check_narrowing(backend, visible, data.draw(st.sampled_from(visible)))

    with simulate(snapshot):
        *_, every = sound_answers(backend)
        assert every
        strategy = environments(backend, [device.uuid for device in every if device.uuid])
        check()
        # Chance seldom hits a repeat, or the first index that is out of range.
        edges = ["0", str(len(every) - 1), str(len(every)), ""]
        for variable, *entries in product(registry.get(backend).masks, edges, edges):
            with mock.patch.dict(os.environ, {variable: ",".join(entries)}):
                sound_answers(backend)


def check_narrowing(backend, visible, device):
    """The mask that is made for a rank, from whatever mask there is, leaves just its device."""
    try:
        variables = lazyaccel.worker_env(device.index, backend=backend)
    except lazyaccel.LazyAccelError as error:
        if "NVML gave none" not in str(error):
            raise
        return
    with mock.patch.dict(os.environ, variables):
        assert lazyaccel.devices(backend) == (device.replace(index=0),), (variables, visible)


@st.composite
def damaged_machines(draw, snapshot):
    snapshot = copy.deepcopy(snapshot)
    files, links = snapshot["files"], snapshot["links"]
    paths = [*files, *links, "etc/OpenCL/vendors/other.icd", "dev/dxg", ".dockerenv"]
    tables = [path for path, text in files.items() if "\n" in text.strip()]  # the most parsed
    chosen = st.sampled_from(tables or paths) | st.sampled_from(paths)
    for path in draw(st.lists(chosen, min_size=1, max_size=4, unique=True)):
        table = links if path in links else files
        original = table.pop(path, "")
        fate = draw(st.sampled_from(["damaged", "damaged", "gone", "denied", "renamed"]))
        if fate == "damaged":
            table[path] = draw(damaged(original))
        elif fate == "denied":
            table[path] = original
            snapshot["denied"].append(path)
        elif fate == "renamed":
            table[draw(damaged(path))] = original
    return snapshot


@pytest.mark.parametrize("name", MACHINES)
def test_any_machine_files_give_sound_answers(name):
    backend, healthy = MACHINES[name]

    @examples(15, name)
    @given(damaged_machines(healthy), environments(backend))
    def check(snapshot, env):
        try:
            _format.check(snapshot)
        except _format.SnapshotError:  # a path that no machine has
            return
        with simulate(snapshot, built=["cuda"], env=env):
            sound_answers(backend)
            assert lazyaccel.current() in (None, "cuda")
            assert all(finding.problem for finding in doctor.findings())

    check()


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=4,
)


def places(value, *path):
    """The keys that lead to each part of a JSON value, at any depth."""
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places(value[key], *path, key)


@st.composite
def damaged_json(draw, value, path):
    """`value`, with the part at `path` changed, replaced or dropped."""
    if not path:
        return draw(JSON | damaged(value) if isinstance(value, str) else JSON)
    value, key = copy.copy(value), path[0]
    if len(path) == 1 and draw(st.booleans()):
        del value[key]
    else:
        value[key] = draw(damaged_json(value[key], path[1:]))
    return value


@pytest.mark.parametrize("name", ["wsl", "mig", "mixed-cuda", "opencl", "mps"])
@examples(25)
@given(data=st.data())
def test_a_snapshot_is_refused_or_gives_sound_answers(name, data):
    backend, snapshot = MACHINES[name]
    snapshot = {**snapshot, "builds": {"torch": {"cuda": "13.0"}}, "env": {"ZE_AFFINITY_MASK": "0"}}
    paths = [path for path in places(snapshot) if len(path) < 2 or path[0] != "files"]
    snapshot = data.draw(damaged_json(snapshot, data.draw(st.sampled_from(paths[::-1]))))
    try:
        checked = _format.check(_format.parse(json.dumps(snapshot).encode()))
    except _format.SnapshotError as error:
        assert str(error).isprintable()  # noqa: PT017
        return
    with simulate(checked):
        sound_answers(backend)
        assert all(finding.problem for finding in doctor.findings())
        if data.draw(st.integers(0, 9)) == 9:  # It is slow.
            assert take()["platform"] == checked["platform"]


@examples(100)
@given(
    damaged_bytes(json.dumps({"files": {"dev/kfd": ""}, "links": {"a": "dev"}, "version": 1})),
    st.sampled_from([b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF32_BE, b"```\n"]),
)
def test_any_bytes_are_a_snapshot_or_a_refusal(data, start):
    try:
        checked = _format.check(_format.parse(start + data))
    except _format.SnapshotError:
        return
    assert _format.check(checked) == checked


@pytest.mark.parametrize("path", [path for path, text in PACKAGE_FILES.items() if text])
def test_any_package_file_gives_a_build(path, install):
    site = install(PACKAGE_FILES)
    package = path.partition("/")[0]

    @examples(25, path)
    @given(damaged_bytes(PACKAGE_FILES[path]))
    def check(content):
        (site / path).write_bytes(content)
        lazyaccel.refresh()
        build = builds.build_of(package)
        assert set(build) <= set(possible_backends(package))
        assert all(version is None or version.strip("'\"") for version in build.values())
        assert lazyaccel.current(package=package) in (None, *build)
        assert all(name.isprintable() for name in _scan._search())

    with simulate(MACHINES["cuda"][1]):
        check()


@examples(50)
@given(
    damaged_bytes("/opt/acme/libacme.so.1\n"),
    st.dictionaries(
        st.sampled_from(_scan.VARIABLES),
        (st.sampled_from(["{}", "{}/acme.icd", "acme.icd"]) | WORDS).filter(can_be_a_variable),
    ),
)
def test_any_icd_file_names_at_most_one_driver(content, env):
    with tempfile.TemporaryDirectory() as root:
        lay_out(root, {"acme.icd": content, "etc/OpenCL/vendors/acme.icd": content})
        env = {name: value.replace("{}", root) for name, value in env.items()}
        with mock.patch.dict(os.environ, env, LAZYACCEL_ROOT=root):
            lazyaccel.refresh()
            drivers, stems = _scan.drivers(), _scan.loadable_stems()
    assert len(set(drivers)) == len(drivers)
    assert all(drivers)
    assert all(stem.endswith((".so", ".dll")) and "/" not in stem for stem in stems)
    assert env or len([name for name in drivers if "pocl" not in name]) <= 1


def test_any_compatibility_note_in_libcuda_gives_its_branches(tmp_path, monkeypatch):
    source = "int cuDriverGetVersion(int *version) { *version = 13020; return 0; }"
    # Not by libcuda's name, or every later test would find a driver loaded in this process.
    library = native.library(tmp_path / "libversion.so", source)
    monkeypatch.setenv(_libcuda._LOADED_VARIABLE, str(library))
    noted = tmp_path / "noted"
    monkeypatch.setattr(process.Process, "libraries", lambda *_: [str(noted)])
    rest = ':"13.2","driver":[535,570],"device":[1,2,7]}'

    def examined(note):
        noted.write_bytes(b"\x7fELF" + b'{"format":1,"CUDA version"' + note + b"\0more")
        return _libcuda.examine()

    @examples(100)
    @given(damaged_bytes(rest) | JSON.map(lambda v: f':1,"driver":{json.dumps(v)}}}'.encode()))
    def check(note):
        found = examined(note)
        assert (found["state"], found["cuda_version"]) == ("found", "13.2")
        assert type(found["branches"]) is list
        assert all(type(branch) is int for branch in found["branches"])

    assert examined(rest.encode())["branches"] == [535, 570]
    assert examined(b":" + b"[" * 4000)["branches"] == []
    check()


@examples(100)
@given(damaged("0-23,48-71,96"), st.sets(st.integers(0, 99)))
def test_any_cpu_list_is_read_in_rising_order_or_not_at_all(text, cpus):
    read = pci.parse_cpu_list(text)
    assert read is None or list(read) == sorted(set(read))
    assert set(pci.parse_cpu_list(",".join(map(str, sorted(cpus)))) or ()) == cpus


def one_damaged(files):
    """These files, with one of them damaged."""
    return st.one_of(
        damaged_bytes(text).map(lambda content, path=path: {**files, path: content})
        for path, text in files.items()
    )


CGROUPS = {
    "meminfo": "MemFree:   1024 kB\nMemAvailable:   4096 kB\n",
    "self/cgroup": "4:cpu,memory:/job\n0::/job\n",
    "self/mountinfo": "40 36 0:36 / v2 rw shared:9 - cgroup2 cgroup2 rw\n"
    "41 36 0:37 /job v\\061 rw - cgroup cgroup rw,memory\n",
    "v2/job/memory.max": "3000\n",
    "v2/job/memory.current": "1500\n",
    "v2/job/memory.stat": "active_file 100\ninactive_file 200\n",
    "v1/memory.limit_in_bytes": "9000\n",
    "v1/memory.usage_in_bytes": "10\n",
}


@needs.posix
def test_any_cgroup_files_give_an_amount(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # The mount points are relative.

    def free(files):
        lay_out(tmp_path, files)
        return memory.free_on_linux(tmp_path)

    @examples(100)
    @given(one_damaged(CGROUPS))
    def check(files):
        assert 0 <= free(files) <= 4096 << 10

    assert free(CGROUPS) == 1800
    check()


PROC = {
    "maps": "7f00-7f80 r-xp 00026000 fe:00 1234    /usr/lib/libpocl.so.2 (deleted)\n"
    "7f80-7f90 rw-p 00000000 00:00 0\n7fa0-7fb0 r-xp 00000000 00:00 0    [vdso]\n",
    "stat": "4047 (a) b) R 3921 3921 1477 0 -1 4194368 10 0\n",
    "task/7/comm": "cuda00001400006\n",
    "task/7/syscall": "202 0x7f88 0x189 0x0 0x0 0x0 0x0 0x7ffc 0x7faa\n",
}


@needs.linux
def test_any_proc_files_give_an_answer_or_oserror(tmp_path):
    def answers(files):
        lay_out(tmp_path, files)
        other = lazyaccel.Process(1)
        other._folder = str(tmp_path)
        questions = {
            "libraries": lambda: other.libraries("lib"),
            "threads": lambda: list(other.thread_names()),
            "waits": lambda: other.waits_inside("/usr/lib/libpocl.so.2"),
            "parent": lambda: other.forked_from() is not None,
        }
        for name, question in questions.items():
            try:
                yield name, question()
            except OSError:
                yield name, None

    @examples(100)
    @given(one_damaged(PROC))
    def check(files):
        found = dict(answers(files))
        assert all(Path(path).name.startswith("lib") for path in found["libraries"] or ())
        assert found["threads"] != []  # A process with no thread would be a false "safe".

    assert all(dict(answers(PROC)).values())
    check()


@examples(50)
@given(damaged(PROC["stat"]), damaged("RANK=1\0A=b=c\0\0"))
def test_any_ancestry_ends(stat, environ):
    with mock.patch.object(ranks, "_read", lambda _, name: stat if name == "stat" else environ):
        starts = list(ranks.ancestry())
    assert len(starts) <= 64
    assert not any("=" in name for start in starts for name in start.variables)


def received(data, limit):
    """The messages in these bytes, and the error that ended them."""
    reader, writer = pipe()
    os.write(writer, data)
    spare, unused = pipe()
    os.close(writer)
    os.close(spare)
    channel, messages = Channel(reader, unused), []
    try:
        while True:
            messages.append(channel.receive(limit, time.monotonic() + 30))
    except (ChannelError, Closed) as error:
        return messages, type(error)
    finally:
        channel.close()


def framed(messages):
    reader, writer = pipe()
    channel = Channel(reader, writer)
    for message in (*messages, b""):  # one more, so that there is always something to read
        channel.send(message)
    data = os.read(reader, 1 << 16)
    channel.close()
    return data[: -struct.calcsize("!4sQ")]


MESSAGES = st.lists(st.binary(max_size=20) | st.just(b"LZA1" + bytes(8)), max_size=4)


@examples(100)
@given(MESSAGES, st.integers(0, 140))
def test_a_stream_that_is_cut_gives_whole_messages_only(messages, length):
    whole = [each for n, each in enumerate(messages, 1) if len(framed(messages[:n])) <= length]
    assert received(framed(messages)[:length], 20) == (whole, Closed)


@examples(100)
@given(MESSAGES, st.sampled_from([b"", b"LZA1", b"LZA1" + bytes(7)]), st.binary(max_size=40))
def test_junk_in_a_stream_spoils_nothing_before_it_and_keeps_to_the_limit(messages, start, junk):
    found, _ = received(framed(messages) + start + junk, 20)
    assert found[: len(messages)] == messages
    assert all(len(message) <= 20 for message in found)
