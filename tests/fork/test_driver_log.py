"""The real driver's log settles what its thread cannot. Each verdict meets a real fork."""

import pytest

from support import native
from support.running import shown, unshared
from support.runtimes import CUDA, EXPERIMENT, VERDICT

NO_DEVICE = 100
HARMED = ["failed", "poisoned", "SIGSEGV"]
NVML = "ctypes.CDLL('libnvidia-ml.so.1').nvmlInit()"
ROLL_OVER = "[ctypes.CDLL('libcuda.so.1').cuDriverGetVersion(None) for _ in range(100)]"


@pytest.fixture(scope="session")
def threaded_nvml_folder(tmp_path_factory):
    return native.stand_in(tmp_path_factory, "threaded_nvml.c", "libnvidia-ml.so.1")


@pytest.fixture
def threaded_nvml(real_libcuda, threaded_nvml_folder, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(threaded_nvml_folder), prepend=":")


def experiment(*actions, **options):
    return shown(VERDICT, CUDA, *actions, EXPERIMENT, **options)


def test_nvml_alone_is_safe(threaded_nvml):
    assert experiment(NVML) == ["clean", "clean", NO_DEVICE]


@pytest.mark.wheels
def test_after_torchs_device_count_a_child_can_pin_and_init(threaded_nvml, machine):
    machine.nvidia(2)
    code = """
        import lazyaccel, torch
        assert torch.cuda.device_count() == 1
        assert "cuda00001400006" in lazyaccel.Process().thread_names()
        def child():
            lazyaccel.pin(1, backend="cuda")
            lazyaccel.init("cuda")
        show([lazyaccel.is_fork_safe(), forked(child, 60)])
    """
    is_safe, outcome = shown(code)
    assert is_safe
    assert outcome.startswith("InitError: cuInit failed with CUDA_ERROR_NO_DEVICE")


def test_nvml_and_a_failed_cuinit_is_certain_and_gives_the_code(threaded_nvml):
    check = "import lazyaccel; assert '100 (CUDA_ERROR_NO_DEVICE)' in str(lazyaccel.fork_hazards())"
    assert experiment(NVML, "cu_init()", check) == HARMED


@pytest.mark.parametrize(
    ("before", "expected"),
    [
        ("ctypes.CDLL('libcuda.so.1')", ["clean", "clean", NO_DEVICE]),
        ("cu_init()", HARMED),
        (f"{NVML}; cu_init()", ["uncertain", "poisoned", "SIGSEGV"]),
    ],
)
def test_a_log_that_has_rolled_over_leaves_it_to_the_thread(threaded_nvml, before, expected):
    assert experiment(before, ROLL_OVER) == expected


def test_cuinit_with_flags(real_libcuda):
    assert experiment("assert ctypes.CDLL('libcuda.so.1').cuInit(1) == 1") == HARMED


def test_a_thread_that_was_renamed(real_libcuda):
    rename = """
        cu_init()
        for thread in os.listdir("/proc/self/task"):
            with open(f"/proc/self/task/{thread}/comm", "w") as name:
                name.write("renamed")
    """
    assert experiment(rename) == HARMED


def test_a_read_only_proc(real_libcuda):
    assert experiment("cu_init()", under=unshared("mount -o remount,bind,ro /proc")) == HARMED


def test_another_pid_namespaces_proc(real_libcuda):
    # The shell stays as process 1, which no signal that it does not handle can kill.
    under = [*unshared("true"), "unshare", "--pid", "--fork", "sh", "-c", '"$@"; exit', "sh"]
    assert experiment("cu_init()", under=under) == HARMED


@pytest.mark.parametrize("name", ["libcuda-1a2b3c4d.so", "libcuda_1a2b.so.1", "libcuda.1a2b.so"])
def test_a_driver_under_a_mangled_name(real_libcuda, tmp_path, name):
    (tmp_path / name).write_bytes((real_libcuda / "libcuda.so.1").read_bytes())
    mangled = f"cu_init = lambda: ctypes.CDLL({str(tmp_path / name)!r}).cuInit(0)"
    assert experiment(mangled, "cu_init()") == HARMED
    (tmp_path / name).unlink()  # It is 100 MB.


def test_another_library_with_such_a_name_is_no_driver(tmp_path):
    path = native.library(tmp_path / "libcuda_utils.so", "void help(void) {}")
    assert shown(VERDICT, CUDA, f"ctypes.CDLL({str(path)!r}); show(verdict('cuda'))") == "clean"


DAEMONIZE = """
    if os.fork():
        os._exit(0)
    if os.fork():
        os._exit(0)
    os.closerange(3, 256)
"""


@pytest.mark.parametrize(
    ("action", "expected"), [("cu_init()", "poisoned"), ("ctypes.CDLL('libcuda.so.1')", "clean")]
)
def test_a_daemon_that_imports_lazyaccel_last(real_libcuda, action, expected):
    assert shown(VERDICT, CUDA, action, DAEMONIZE, "show(verdict('cuda'))") == expected


def test_a_daemon_keeps_the_address_space_of_a_successful_start(stand_in_cuda):
    reserve = """
        cu_init()
        size, flags = ctypes.c_size_t(2 << 20), 0x22  # private and anonymous
        ctypes.CDLL(None).mmap(ctypes.c_void_p(0x200000000), size, 0, flags, -1, ctypes.c_long(0))
    """
    assert shown(VERDICT, CUDA, reserve, DAEMONIZE, "show(verdict('cuda'))") == "poisoned"


@pytest.mark.parametrize(
    ("first", "has_log"),
    [("import lazyaccel", True), ("pass", True), ("pass", False)],
    ids=["a seen fork", "an unseen fork", "an unseen fork with no log"],
)
def test_a_parent_that_starts_after_the_fork_poisons_nobody(real_libcuda, first, has_log):
    code = f"""
        {first}
        ctypes.CDLL("libcuda.so.1"), os.eventfd(0), {has_log} or {ROLL_OVER}
        reader, writer = os.pipe()
        if os.fork() == 0:
            os.read(reader, 1)
            show([verdict("cuda"), cu_init()])
            os._exit(0)
        cu_init()
        os.write(writer, b"!")
        os.wait()
    """
    assert shown(VERDICT, CUDA, code) == ["clean", NO_DEVICE]


def test_without_a_log_an_ancestors_older_thread_tells(real_libcuda):
    check = "show(forked(lambda: forked(lambda: verdict('cuda'))))"
    assert shown(VERDICT, CUDA, "cu_init()", ROLL_OVER, check) == "poisoned"
