"""The default memory limit of a pool."""

import pytest

from lazyaccel._host.memory import available_memory, free_on_linux
from support import needs

GIB = 1 << 30


@pytest.fixture
def free(machine):
    """What is free on a machine with 64 GiB available, given its cgroup files."""

    def lay_out(membership, mounts, files):
        machine.write("proc/meminfo", f"MemFree:   1024 kB\nMemAvailable:   {64 << 20} kB\n")
        machine.write("proc/self/cgroup", membership)
        lines = [
            f"40 36 0:36 {root} {machine.root}/{folder} rw shared:9 - {kind} cgroup {options}\n"
            for root, folder, kind, options in mounts
        ]
        machine.write("proc/self/mountinfo", "".join(lines))
        for path, value in files.items():
            machine.write(path, f"{value}\n")
        return free_on_linux(machine.root / "proc")

    return lay_out


@needs.linux
@pytest.mark.parametrize(
    ("files", "gibibytes"),
    [
        pytest.param({"job/step/memory.max": "max"}, 64, id="no limit"),
        pytest.param({"job/step/memory.max": 100 * GIB}, 64, id="more than the machine has"),
        pytest.param({"job/step/memory.max": 8 * GIB, "job/step/memory.current": GIB}, 7, id="own"),
        pytest.param({"job/memory.max": 8 * GIB, "job/memory.high": 6 * GIB}, 6, id="high"),
        pytest.param({"job/memory.max": GIB, "job/memory.current": 2 * GIB}, 0, id="overdrawn"),
        pytest.param({"other/memory.max": GIB}, 64, id="a sibling's"),
        pytest.param({"job/memory.max": "\0²", "memory.max": ""}, 64, id="junk"),
        pytest.param(
            {
                "job/step/memory.max": 8 * GIB,
                "job/memory.max": 16 * GIB,
                "job/memory.current": 14 * GIB,
            },
            2,
            id="a fuller ancestor",
        ),
        pytest.param(
            {
                "job/memory.max": 8 * GIB,
                "job/memory.current": 8 * GIB,
                "job/memory.stat": f"file {7 * GIB}\ninactive_file {2 * GIB}\nactive_file {GIB}",
            },
            3,
            id="cached files",
        ),
    ],
)
def test_version_2(files, gibibytes, free):
    files = {f"cgroup/{path}": value for path, value in files.items()}
    assert free("0::/job/step\n", [("/", "cgroup", "cgroup2", "rw")], files) == gibibytes * GIB


@needs.linux
def test_version_1_beside_an_empty_version_2(free):
    mounts = [
        ("/", "cpu", "cgroup", "rw,cpu"),
        ("/", r"the\040memory", "cgroup", "rw,memory"),
        ("/", "unified", "cgroup2", "rw"),
    ]
    files = {
        "the memory/slurm/job/memory.limit_in_bytes": 9223372036854771712,
        "the memory/slurm/memory.limit_in_bytes": 8 * GIB,
        "the memory/slurm/memory.usage_in_bytes": 4 * GIB,
        "the memory/slurm/memory.stat": f"inactive_file 0\ntotal_inactive_file {GIB}",
    }
    assert free("5:cpu:/\n4:memory:/slurm/job\n0::/\n", mounts, files) == 5 * GIB


@needs.linux
@pytest.mark.parametrize(
    ("root", "own", "gibibytes"),
    [("/docker/1f", "/docker/1f", 2), ("/", "/", 2), ("/docker/1f", "/x", 64), ("/", "/../x", 64)],
)
def test_a_container_sees_only_its_part_of_the_tree(root, own, gibibytes, free):
    mounts = [(root, "memory", "cgroup", "rw,memory")]
    files = {"memory/memory.limit_in_bytes": 2 * GIB}
    assert free(f"4:memory:{own}\n", mounts, files) == gibibytes * GIB


def test_without_proc_it_is_unknown(tmp_path):
    assert free_on_linux(tmp_path) is None


def test_a_simulated_machine_still_has_the_real_memory(machine):
    assert 1 << 24 < available_memory() < 1 << 48
