"""The tracker's verdict on the real PoCL, against what a real forked child then does."""

import pytest

from support.running import shown
from support.runtimes import OPENCL, VERDICT

# A child that works is given all the time it needs; one that hangs is not waited for long.
EXPERIMENT = """
parent = verdict("opencl")
seconds = 3 if parent == "started" else 60
show([parent, forked(lambda: verdict("opencl")), forked(use_opencl, seconds)])
"""
PLATFORMS = "import pyopencl; pyopencl.get_platforms()"
DEVICES = f"{PLATFORMS}[0].get_devices()"
HANGS = ["started", "poisoned", "SIGALRM"]


@pytest.fixture(params=["wheel", "debian"])
def one_driver(request, pocl, monkeypatch):
    if request.param == "debian":
        monkeypatch.setenv("OCL_ICD_VENDORS", str(request.getfixturevalue("debian_pocl")))


@pytest.mark.parametrize(
    ("action", "expected"),
    [
        ("import pyopencl", ["clean", "clean", "works"]),
        (PLATFORMS, ["uncertain", "poisoned", "works"]),
        (DEVICES, HANGS),
    ],
    ids=["import", "platforms", "devices"],
)
def test_one_driver(one_driver, action, expected):
    """openmm#1886"""
    assert shown(VERDICT, OPENCL, action, EXPERIMENT) == expected


def test_with_two_drivers_listing_platforms_starts_them(pocl, debian_pocl):
    env = {"OCL_ICD_VENDORS": debian_pocl.parent}
    assert shown(VERDICT, OPENCL, PLATFORMS, EXPERIMENT, env=env) == HANGS


def test_a_child_that_imports_lazyaccel_only_after_the_fork(one_driver):
    assert shown(VERDICT, DEVICES, "show(forked(lambda: verdict('opencl'), 60))") == "poisoned"


def test_a_driver_known_only_from_its_icd_file(pocl, debian_pocl, tmp_path):
    code = f"""
        import ctypes, shutil
        ctypes.CDLL({debian_pocl.read_text().strip()!r})
        path = next(l.split()[-1] for l in open("/proc/self/maps") if "libpocl" in l)
        shutil.copy(path, {str(tmp_path / "libacme.so.1")!r}); show(None)
    """
    shown(code)
    (tmp_path / "acme.icd").write_text(str(tmp_path / "libacme.so.1"))
    env = {"OCL_ICD_VENDORS": tmp_path / "acme.icd"}
    assert shown(VERDICT, PLATFORMS, "show(verdict('opencl'))", env=env) == "uncertain"
