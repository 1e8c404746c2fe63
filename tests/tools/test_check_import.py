import json
import os
import subprocess
import textwrap

import pytest

from lazyaccel.testing import assert_import_clean
from support import acme, native, needs
from support.running import cli, run
from support.watching import CU_INIT, SMALL_TORCH

pytestmark = needs.linux  # For the others, see test_platforms.py.


@pytest.fixture
def check(install):
    """Check a module, `subject`, with this source. Returns the exit code and the JSON."""

    def checked(source, *options, files=(), **run_options):
        install({"subject.py": textwrap.dedent(source), **dict(files)})
        done = cli("check-import", "--json", *options, "subject", **run_options)
        assert done.stderr == ""
        return done.returncode, json.loads(done.stdout)["modules"][0]

    return checked


def culprit(found):
    (start,) = found["starts"]
    return start["backend"], os.path.basename(start["culprit"]["path"]), start["culprit"]["line"]


@pytest.mark.slow
@needs.cuda_python
def test_the_report_gives_backend_chain_culprit_and_fix(install):
    site = install(
        {
            "app/__init__.py": "import os\nfrom . import kernels\n",
            "app/kernels.py": "import helper\n\nhelper.count()\n",
            "helper.py": (
                "from cuda.bindings import runtime\ndef count():\n"
                "    return runtime.cudaGetDeviceCount()\n"
            ),
        }
    )
    done = cli("check-import", "json", "app")
    assert done.returncode == 1
    assert done.stdout.splitlines()[:10] == [
        "json: clean",
        "app: starts cuda",
        "  backend  cuda",
        f"  imports  app          {site}/app/__init__.py:2",
        f"           app.kernels  {site}/app/kernels.py:3",
        f"  calls    {site}/app/kernels.py:3",
        f"           {site}/helper.py:3",
        f"  culprit  {site}/helper.py:3",
        "           return runtime.cudaGetDeviceCount()",
        '  fix      Use lazyaccel.device_count("cuda"), which starts nothing. Or leave the line:',
    ]
    assert 'lazyaccel.defer("helper:count") cures this' in done.stdout


@needs.cuda_python
def test_asking_is_no_false_alarm_and_sees_one_gpu_whatever_the_mask(check):
    source = """
        import ctypes, lazyaccel, pynvml
        from cuda.bindings import driver
        assert driver.cuDriverGetVersion()[1] >= 12000
        assert driver.cuDeviceGetCount()[0] == 3
        pynvml.nvmlInit()
        gpu = pynvml.nvmlDeviceGetHandleByIndex(0)
        (device,) = lazyaccel.devices("cuda")
        assert pynvml.nvmlDeviceGetCount() == 1
        assert pynvml.nvmlDeviceGetUUID(gpu) == device.uuid
        assert pynvml.nvmlDeviceGetName(gpu) == device.name
        assert pynvml.nvmlDeviceGetMemoryInfo(gpu).total == device.memory
        assert pynvml.nvmlDeviceGetCudaComputeCapability(gpu) == device.capability
        assert pynvml.nvmlDeviceGetPciInfo(gpu).busId.lower().endswith(device.pci_address)
        assert lazyaccel.is_fork_safe()
    """
    code, found = check(source, env={"CUDA_VISIBLE_DEVICES": ""})
    assert (code, found["verdict"], found["problem"]) == (0, "clean", None)


@pytest.mark.slow
@needs.cuda_python
def test_a_start_behind_a_test_for_a_gpu_is_caught(check):
    source = """\
        import pynvml
        from cuda.bindings import driver
        pynvml.nvmlInit()
        if pynvml.nvmlDeviceGetCount():
            driver.cuInit(0)
    """
    code, found = check(source)
    assert (code, culprit(found)) == (1, ("cuda", "subject.py", 5))


@pytest.mark.parametrize(
    "name", ['"libcuda.so"', '"/usr/lib64/libcuda.so.1"', 'ctypes.util.find_library("cuda")']
)
def test_every_way_to_name_the_driver_finds_the_stand_in(check, name):
    code, found = check(f"import ctypes.util\nctypes.CDLL({name}).cuInit(0)")
    assert (code, culprit(found)) == (1, ("cuda", "subject.py", 2))


@pytest.mark.slow
@needs.cuda_python
def test_the_verdict_is_the_same_beside_the_real_driver_which_stays_unloaded(check, real_libcuda):
    source = """\
        from cuda.bindings import driver
        assert driver.cuInit(0) == (0,)
        assert "cuda-compat" not in open("/proc/self/maps").read()
    """
    code, found = check(source, env={"CUDA_INJECTION64_PATH": "/a/profiler.so"})
    assert (code, culprit(found), found["problem"]) == (1, ("cuda", "subject.py", 2), None)


def test_native_code_that_opens_the_real_driver_by_its_path_is_caught(check, real_libcuda):
    source = f"""\
        import _ctypes, ctypes
        driver = ctypes.CDLL(None, handle=_ctypes.dlopen("{real_libcuda}/libcuda.so.1"))
        assert driver.cuInit(0) == 100
    """
    code, found = check(source)
    assert (code, culprit(found), found["problem"]) == (1, ("cuda", "subject.py", 3), None)


def test_the_stand_in_exports_all_that_the_real_driver_does(real_libcuda):
    from lazyaccel._tools.vendors.cuda._driver_names import NAMES

    command = ["nm", "-D", "--defined-only", "-j", real_libcuda / "libcuda.so.1"]
    real = subprocess.check_output(command, text=True).split()
    assert {name for name in real if name.startswith("cu") and name[2].isupper()} <= set(NAMES)


@pytest.mark.parametrize(("statements", "code"), [("", 0), ("cuInit(0);", 1)])
def test_an_extension_linked_against_libcuda_imports(check, install, tmp_path, statements, code):
    names = ["cuInit", "cuMemAlloc_v2", "cuNotInventedYet", "cuNorThis"]
    stub = native.library(
        tmp_path / "stub/libcuda.so",
        "".join(f"int {name}(unsigned flags) {{ return 34; }}" for name in names),
        "-Wl,-soname,libcuda.so.1",
    )
    declarations = "".join(f"int {name}(unsigned);" for name in names)
    declarations += f"void *used[] = {{{', '.join(names)}}};"
    native.extension(install({}), "linked", declarations, statements, stub)
    result, found = check("\nimport linked")
    assert (result, found["problem"]) == (code, None)
    if code:
        assert culprit(found) == ("cuda", "subject.py", 2)
        assert [step["module"] for step in found["starts"][0]["imports"]] == ["subject", "linked"]


def test_a_symbol_that_is_not_the_drivers_still_fails_the_import(check, install):
    native.extension(install({}), "linked", "int cublasCreate(void);", "cublasCreate();")
    code, found = check("import linked")
    assert code == 2
    assert "undefined symbol: cublasCreate" in found["problem"]


@pytest.mark.slow
def test_a_start_on_a_native_thread_names_the_line_that_was_running(check, tmp_path):
    path = native.library(tmp_path / "threaded.so", native.ON_A_THREAD)
    code, found = check(f"import ctypes\nctypes.CDLL('{path}').start_and_wait()")
    assert (code, culprit(found)) == (1, ("cuda", "subject.py", 2))
    assert found["starts"][0]["native_thread"]


def test_a_native_thread_may_ask_for_the_drivers_version(check, tmp_path):
    source = native.ON_A_THREAD.replace("cuInit", "cuDriverGetVersion")
    path = native.library(tmp_path / "threaded.so", source)
    assert check(f"import ctypes\nctypes.CDLL('{path}').start_and_wait()")[0] == 0


@pytest.mark.full
@pytest.mark.parametrize(("call", "certain"), [("cuInit", True), ("cuDriverGetVersion", False)])
def test_so_is_one_that_an_extension_waits_for_with_the_gil(check, tmp_path, call, certain):
    path = native.library(tmp_path / "threaded.so", native.ON_A_THREAD.replace("cuInit", call))
    code, found = check(f"import ctypes\nctypes.PyDLL('{path}').start_and_wait()")
    (start,) = found["starts"]
    assert (code, found["problem"]) == (1, None)
    assert (start["native_thread"], start["certain"]) == (True, certain)


@pytest.mark.slow
def test_a_start_on_a_python_thread_that_outlives_the_import(check):
    source = """\
        import ctypes, threading
        def start():
            ctypes.CDLL("libcuda.so.1").cuInit(0)
        threading.Timer(0.6, start).start()
    """
    code, found = check(source)
    assert (code, culprit(found)) == (1, ("cuda", "subject.py", 3))


def test_a_start_in_a_fork_is_not_the_importers(check):
    source = """
        import ctypes, os
        if os.fork() == 0:
            ctypes.CDLL("libcuda.so.1").cuInit(0)
        else:
            os.wait()
    """
    assert check(source)[0] == 0


ENDINGS = {
    "raise KeyError('x')": "the import raised KeyError: 'x' (at ",
    "raise SystemExit(0)": "the import raised SystemExit: 0",
    "import os; os._exit(0)": "the process exited with code 0",
    "import os; os.kill(os.getpid(), 9)": "the process was killed by SIGKILL",
    "import os; os.closerange(3, 256)": "the process ",
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_an_import_that_does_not_finish_never_passes(check, ending):
    code, found = check(ending)
    assert (code, found["verdict"]) == (2, "unknown")
    assert found["problem"].startswith(ENDINGS[ending])


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["raise KeyError", "import os; os.kill(os.getpid(), 9)"])
def test_a_start_counts_however_the_import_ends(check, ending):
    code, found = check(CU_INIT + ending)
    assert (code, culprit(found)) == (1, ("cuda", "subject.py", 2))
    assert found["problem"]


def test_a_platform_that_cannot_be_watched_never_passes(check):
    site = "from lazyaccel._tools.culprits import native\nnative._LITTLE_ENDIAN_64 = b'another CPU'"
    code, found = check("", files={"sitecustomize.py": site})
    assert code == 2
    assert "cannot be watched" in found["problem"]
    assert "little-endian" in found["unwatched"]["cuda"]


def test_a_check_that_cannot_be_set_up_never_passes(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
    with pytest.raises(AssertionError, match="could not be set up"):
        assert_import_clean("json")


def test_a_start_before_the_import_is_not_blamed_on_it(check):
    site = "import acme_framework\nacme_framework.start()"
    code, found = check("", files={**acme.FILES, "sitecustomize.py": site})
    assert (code, found["starts"]) == (2, [])
    assert "acme had started before the import" in found["problem"]


@pytest.mark.full
@pytest.mark.parametrize(
    ("source", "line", "certain"),
    [
        ("platform = cl.get_platforms()[0]\nplatform.get_devices()", 3, True),
        ("cl.create_some_context(interactive=False)", 2, True),
        ("cl.get_platforms()", 2, False),
    ],
)
def test_opencl_is_caught_to_the_line(check, pocl, source, line, certain):
    code, found = check(f"import pyopencl as cl\n{source}")
    assert (code, culprit(found)) == (1, ("opencl", "subject.py", line))
    assert found["starts"][0]["certain"] is certain


@pytest.mark.slow
@pytest.mark.parametrize("has_loader", [True, False])
def test_opencl_is_caught_without_pyopencl(check, tmp_path, monkeypatch, has_loader):
    if not has_loader:
        (tmp_path / "libOpenCL.so.1").touch()  # The search ends at this, and fails.
        monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=":")
    source = """\
        from ctypes import CDLL, byref, c_uint, c_uint64, c_void_p
        cl, platform = CDLL("libOpenCL.so.1"), c_void_p()
        cl.clGetPlatformIDs(1, byref(platform), None)
        cl.clGetDeviceIDs(platform, c_uint64(0xFFFFFFFF), 0, None, byref(c_uint()))
    """
    code, found = check(source)
    assert (code, culprit(found)) == (1, ("opencl", "subject.py", 4))


@needs.cuda_python
def test_importing_the_bindings_is_clean(pocl):
    assert_import_clean("pyopencl", "cuda.bindings.runtime", strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("after", ["", "import innocent"])
def test_other_backends_are_caught_to_the_module(check, after):
    guilty = f"import acme_framework\nacme_framework.start()\n{after}"
    code, found = check(
        "\nimport guilty", files={**acme.FILES, "guilty.py": guilty, "innocent.py": ""}
    )
    assert (code, culprit(found)) == (1, ("acme", "guilty.py", None))
    chain = [(step["module"], step["line"]) for step in found["starts"][0]["imports"]]
    assert chain == [("subject", 2), ("guilty", None)]


@pytest.mark.slow
def test_init_of_any_backend_is_caught_to_the_line(check):
    code, found = check("import lazyaccel\nlazyaccel.init('acme')", files=acme.FILES)
    assert (code, culprit(found)) == (1, ("acme", "subject.py", 2))


def test_signs_that_cannot_tell_never_pass(check):
    code, found = check("import acme_framework as a\na.running = 'uncertain'", files=acme.FILES)
    assert (code, found["problem"]) == (2, "acme may have started: Its flag is set.")


@pytest.mark.slow
def test_it_says_which_backends_could_not_be_watched(check, machine):
    code, found = check("", files=acme.FILES)
    assert code == 0
    assert "rocm" in found["unwatched"]
    assert not {"cuda", "opencl", "acme"} & set(found["unwatched"])
    assert "Not watched on this machine: mtia, rocm" in cli("check-import", "subject").stdout


@pytest.mark.slow
def test_stdout_from_python_and_c_is_reported_and_fails_only_when_strict(check):
    source = """
        import ctypes, sys
        print("\\x1b[2Jbanner")
        ctypes.CDLL(None).printf(b"from C")
        print("a warning", file=sys.stderr)
    """
    code, found = check(source)
    assert (code, found["stdout"], found["stdout_size"]) == (0, "\x1b[2Jbanner\nfrom C", 17)
    done = cli("check-import", "--strict", "subject")
    assert done.returncode == 1
    assert r"'\x1b[2Jbanner'" in done.stdout


def test_a_flood_of_output_is_counted_and_cut_short(check):
    code, found = check("print('x' * 5_000_000)")
    assert (code, found["stdout_size"]) == (0, 5_000_001)
    assert len(found["stdout"]) < 10_000


@pytest.mark.slow
def test_a_start_outranks_a_doubt_and_the_current_folder_counts(tmp_path):
    (tmp_path / "here.py").write_text(CU_INIT)
    (script := tmp_path / "bin/command.py").parent.mkdir()
    script.write_text("import sys, lazyaccel.cli\nsys.exit(lazyaccel.cli.main())")
    done = run(script, "check-import", "missing", "here", cwd=tmp_path)
    assert done.returncode == 1
    assert "missing: could not tell" in done.stdout


@pytest.mark.parametrize("arguments", [["src/app.py"], [".app"], [""], ["--timeout=0", "json"]])
def test_bad_usage(arguments):
    done = cli("check-import", *arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert "module's name" in done.stderr or "positive number" in done.stderr


@pytest.mark.slow
def test_the_assertion_fails_for_a_start_a_doubt_and_strict_output(install):
    install({"starts.py": CU_INIT, "prints.py": "print('hello')"})
    before = dict(os.environ)
    assert_import_clean("prints")
    with pytest.raises(AssertionError) as failure:
        assert_import_clean("starts", "missing", "prints", strict=True)
    for part in ("starts.py:2", "missing: could not tell", "'hello'"):
        assert part in str(failure.value)
    assert os.environ == before


@pytest.mark.full
def test_a_thread_that_never_ends_is_no_pass_but_an_idle_executor_is(check):
    never = "import threading; threading.Thread(target=threading.Event().wait).start()"
    assert check(never, "--timeout", "3")[0] == 2
    idle = "import concurrent.futures as f; pool = f.ThreadPoolExecutor(); pool.submit(int)"
    assert check(idle)[0] == 0


@pytest.mark.slow
def test_a_folder_without_code_never_passes(install):
    site = install({"bare/guilty.py": CU_INIT})
    done = cli("check-import", "bare")
    assert done.returncode == 2
    assert f"{site}/bare is a folder without __init__.py" in done.stdout
    assert cli("check-import", "bare.guilty").returncode == 1


@pytest.mark.full
@pytest.mark.parametrize("name", ["random", "signal", "json"])
def test_a_module_named_like_one_that_the_child_has_imported(tmp_path, name):
    (tmp_path / f"{name}.py").write_text(CU_INIT)
    (tmp_path / "app.py").write_text(f"import {name}")
    done = cli("check-import", "--json", name, "app", cwd=tmp_path)
    found = json.loads(done.stdout)["modules"]
    assert list(map(culprit, found)) == [("cuda", f"{name}.py", 2)] * 2


def test_a_module_that_python_would_never_run_never_passes(tmp_path):
    (tmp_path / "time.py").write_text(CU_INIT)
    done = cli("check-import", "time", cwd=tmp_path)
    assert done.returncode == 2
    assert "time.py did not run" in done.stdout


@pytest.mark.parametrize(("reader", "imports"), [("tqdm.utils", 1), ("other.utils", 2)])
def test_only_a_real_look_at_the_mask_repeats_the_import(check, tmp_path, reader, imports):
    log = tmp_path / "imports"
    files = {f"{reader.replace('.', '/')}.py": "import os\ndict(os.environ)"}
    files[f"{reader.partition('.')[0]}/__init__.py"] = ""
    code, _ = check(f"import {reader}\nopen({str(log)!r}, 'a').write('x')", files=files)
    assert (code, log.read_text()) == (0, "x" * imports)


@pytest.mark.slow
def test_a_module_that_was_imported_before_the_check_runs_again(check):
    source = f"try:\n{textwrap.indent(CU_INIT, '    ')}except OSError:\n    pass"
    code, found = check(source, files={"sitecustomize.py": "import subject"})
    assert code == 1 or "started before the import" in found["problem"]  # beside a real driver


@pytest.mark.slow
@pytest.mark.parametrize(
    "condition",
    [
        "os.environ.get(MASK)",
        "MASK not in os.environ",
        "dict(os.environ).get(MASK) is None",
    ],
)
def test_a_start_that_depends_on_the_mask(check, condition):
    source = f"""\
        import ctypes, os; MASK = "CUDA_VISIBLE_DEVICES"
        if {condition}: ctypes.CDLL("libcuda.so.1").cuInit(0)
    """
    code, found = check(source)
    assert (code, culprit(found)) == (1, ("cuda", "subject.py", 2))


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "value"),
    [("CUDA_VISIBLE_DEVICES", "2,3"), ("CUDA_VISIBLE_DEVICES", ""), ("HIP_VISIBLE_DEVICES", "0")],
)
def test_a_start_that_depends_on_the_callers_own_mask(check, name, value):
    source = f"""\
        import ctypes, os
        if os.environ.get({name!r}) == {value!r}: ctypes.CDLL("libcuda.so.1").cuInit(0)
    """
    code, found = check(source, env={name: value})
    assert (code, culprit(found)) == (1, ("cuda", "subject.py", 2))


@pytest.mark.slow
def test_the_callers_mask_does_not_hide_the_simulated_gpu(check):
    source = """\
        import ctypes, lazyaccel, os
        dict(os.environ)
        if not lazyaccel.is_available("cuda"): ctypes.CDLL("libcuda.so.1").cuInit(0)
    """
    assert check(source, env={"CUDA_VISIBLE_DEVICES": "3"})[0] == 0


@pytest.mark.wheels
def test_a_start_on_a_green_thread(check):
    source = """\
        import _thread, ctypes, eventlet; eventlet.monkey_patch()
        _thread.start_new_thread(lambda: ctypes.CDLL("libcuda.so.1").cuInit(0), ())
    """
    code, found = check(source)
    assert (code, culprit(found)) == (1, ("cuda", "subject.py", 2))


def test_a_clean_import_that_ignores_the_mask_runs_once(check, tmp_path):
    source = "import lazyaccel; lazyaccel.devices(); print(file=open('runs', 'a'), flush=True)"
    assert check(source, cwd=tmp_path)[0] == 0
    assert (tmp_path / "runs").read_text() == "\n"


@pytest.mark.slow
def test_a_start_on_a_thread_that_threading_does_not_know(check):
    source = """\
        import _thread, ctypes, time
        def start(): time.sleep(0.03); ctypes.CDLL("libcuda.so.1").cuInit(0)
        _thread.start_new_thread(start, ())
    """
    code, found = check(source)
    assert (code, culprit(found)) == (1, ("cuda", "subject.py", 2))


def other_lines(found):
    return [line["line"] for line in found["starts"][0]["other_lines"]]


@pytest.mark.slow
def test_every_line_is_listed_also_behind_a_question_and_after_a_real_start(check):
    source = """\
        import torch
        if torch.cuda.is_available():
            torch.cuda.init()
            for _ in range(3): torch.cuda.is_available()
            if torch.cuda.is_available(): torch.cuda.init()
    """
    _, found = check(source, files=SMALL_TORCH)
    assert (culprit(found), other_lines(found)) == (("cuda", "subject.py", 2), [3, 4, 5])
    assert found["starts"][0]["cured_by_defer"] is False
    _, found = check(source, "--defer")
    assert (culprit(found), other_lines(found)) == (("cuda", "subject.py", 3), [5])


@pytest.mark.slow
def test_a_replacement_that_would_leave_a_start_is_not_offered(check):
    _, found = check("import torch\n" + "torch.cuda.is_available()\n" * 2, files=SMALL_TORCH)
    assert found["starts"][0]["advice"].startswith("lazyaccel.defer() cures this")
    assert check("import torch\n" + "torch.cuda.is_available()\n" * 2, "--defer")[0] == 0
    _, found = check("import torch\ntorch.cuda.is_available() and torch.cuda.init()")
    assert found["starts"][0]["advice"].startswith("lazyaccel.defer() does not cure this")


@pytest.mark.slow
def test_the_users_incurable_line_comes_before_a_librarys_question(check, install, monkeypatch):
    library = "import torch\ntorch.cuda.is_available()\ndef encode():\n    torch.cuda.init()"
    site = install({**SMALL_TORCH, "site-packages/eager.py": library})
    monkeypatch.setenv("PYTHONPATH", str(site / "site-packages"), prepend=":")
    _, found = check("import eager\n\neager.encode()")
    assert (culprit(found), other_lines(found)) == (("cuda", "subject.py", 3), [2])
    advice = found["starts"][0]["advice"]
    assert "subject.py:3. Run that line, and any later use of the device, only in the" in advice
    assert "use `lazyaccel run` too" in advice
    assert check("import eager\ndef work():\n    eager.encode()", "--defer")[0] == 0


def test_a_module_that_first_looks_for_the_gpus_files_or_nvidia_smi_finds_them(check):
    source = """\
        import ctypes, glob, os, pathlib, pickle, shutil, subprocess
        def smi(words): return subprocess.check_output(f"nvidia-smi {words}", shell=True).decode()
        assert os.path.exists("/dev/nvidiactl") and os.access("/dev/nvidia0", os.R_OK)
        assert pathlib.Path("/dev/nvidia-uvm").exists() and os.path.exists("/dev/null")
        assert len(glob.glob("/dev/nvidia[0-9]*")) == 1 == len([*pathlib.Path("/dev").glob("*ctl")])
        assert len(os.listdir("/proc/driver/nvidia/gpus")) == 1
        assert "NVRM" in open("/proc/driver/nvidia/version").read()
        assert shutil.which("nvidia-smi") and "CUDA Version" in smi("")
        assert smi("-L").startswith("GPU 0: NVIDIA H100")
        assert smi("--query-gpu=count,memory.total --format=csv,noheader,nounits") == "1, 81920\\n"
        assert pathlib.Path("/dev/nvidia0").is_char_device() and os.path.exists(b"/dev/nvidia0")
        assert "null" in os.listdir("/dev") and "nvidia" in open("/proc/modules").read()
        assert "0x10de\\n" in [open(f).read() for f in glob.glob("/sys/bus/pci/devices/*/vendor")]
        assert not os.system("lspci | grep -q NVIDIA && lsmod | grep -q nvidia")
        assert pickle.loads(pickle.dumps([open, os.stat])) == [open, os.stat]
        shutil.copy2(__file__, f"{__file__}.copy")
        ctypes.CDLL("libcuda.so.1").cuInit(0)
    """
    code, found = check(source, "--defer")
    assert (code, found["problem"], culprit(found)) == (1, None, ("cuda", "subject.py", 17))


@pytest.mark.parametrize("asked", ["nvidia-smi topo -m", "/dev/nvidia"])
def test_a_command_that_the_stand_ins_cannot_answer_never_passes(check, asked):
    code, found = check(f"import os; os.system('{asked}')")
    assert code == 2
    assert asked in found["problem"]


@pytest.mark.slow
def test_the_users_own_line_gets_the_replacement_first(check):
    _, found = check("import torch\ntorch.cuda.is_available()", files=SMALL_TORCH)
    advice = found["starts"][0]["advice"]
    assert advice.startswith('Use lazyaccel.current(package="torch") in ("cuda", "rocm"), which')
    assert "defer() cures this" in advice


@pytest.mark.slow
@pytest.mark.parametrize(
    ("then", "code", "first"),
    [
        ("pass", 0, "lazyaccel.defer() cures this"),
        ("torch.cuda.init()", 1, "lazyaccel.defer() does not cure this: under it, cuda is started"),
        ("compiled()", 1, "lazyaccel.defer() does not cure this: under it, the"),
        ("raise KeyError", 2, "Whether lazyaccel.defer() cures this is not known"),
    ],
)
def test_an_installed_package_is_tried_under_defer(check, install, monkeypatch, then, code, first):
    # defer() would see a call through the library's own ctypes function, and start the driver.
    eager = "import ctypes, torch\ndriver = ctypes.CDLL('libcuda.so.1')\n"
    eager += "compiled = ctypes.cast(driver.cuMemGetInfo_v2, ctypes.CFUNCTYPE(ctypes.c_int))\n"
    site = install({"site-packages/eager.py": f"{eager}if torch.cuda.is_available(): {then}"})
    monkeypatch.setenv("PYTHONPATH", str(site / "site-packages"), prepend=":")
    result, found = check("import eager", files=SMALL_TORCH)
    advice = found["starts"][0]["advice"]
    assert (result, advice[: len(first)]) == (1, first)
    assert ("`lazyaccel run`" in advice) is (code == 0)
    assert check("import eager", "--defer")[0] == code


@pytest.mark.slow
def test_a_refused_call_fails_only_under_defer_and_our_own_probes_never(install):
    swallows = "import ctypes\nctypes.CDLL('libcuda.so.1').cuDeviceGetAttribute(0, 0, 0)"
    site = install({"swallows.py": swallows, "asks.py": "import lazyaccel as a; a.fork_hazards()"})
    assert_import_clean("swallows")
    assert_import_clean("asks", defer=True)
    with pytest.raises(AssertionError) as failure:
        assert_import_clean("swallows", defer=True)
    assert str(failure.value).splitlines()[:3] == [
        "swallows: goes wrong under defer()",
        '  refused  cuDeviceGetAttribute failed with "not initialized" at',
        f"           {site}/swallows.py:2",
    ]


@pytest.mark.full
@pytest.mark.wheels
def test_bitsandbytes_has_four_lines_and_defer_cures_them():
    (start,) = json.loads(cli("check-import", "--json", "bitsandbytes").stdout)["modules"][0][
        "starts"
    ]
    assert len([start["culprit"], *start["other_lines"]]) == 4
    assert start["advice"].startswith("lazyaccel.defer() cures this")
