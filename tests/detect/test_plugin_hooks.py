"""A plugin declares the same data as a row of the catalogue, and gains the same from it."""

import pytest

import lazyaccel
from support import native
from support.binaries import bundle, elf
from support.running import program, shown

ACME = """
import lazyaccel
from lazyaccel import Device, Inventory, Sign
class Acme(lazyaccel.Backend):
    name = "acme"
    def scan(self, details):
        return Inventory("available", devices=(Device("acme", arch="gfx1"),))
"""


def test_signs_are_read_only_behind_the_declared_gate(tmp_path):
    library = native.library(tmp_path / "libacme.so.1", "int unused;")
    code = f"""
        import ctypes
        Acme.libraries, Acme.modules, Acme.renamed_by = ("libacme",), ("acme_sdk",), "ACME_LIBRARY"
        Acme.signs = lambda self, process: Sign("uncertain", "It was asked.")
        lazyaccel.register(Acme())
        opens = [
            lambda: None,
            lambda: ctypes.CDLL({str(library)!r}),
            lambda: sys.modules.update(acme_sdk=sys),
            lambda: os.environ.update(ACME_LIBRARY="libother.so"),
        ]
        show([forked(lambda: [step(), lazyaccel.is_fork_safe()][1]) for step in opens])
    """
    assert shown(ACME, code) == [True, False, False, False]


def test_device_code_is_read_from_the_declared_sections(install, machine):
    library = elf({".acme_code": bundle("gfx2")}, ["libacmert.so.4"])
    install({"kernels/__init__.py": "", "kernels/_C.so": library})
    install({"kernels-1.dist-info/RECORD": "kernels/_C.so,,"})
    code = """
        before = lazyaccel.builds("kernels")
        Acme.sections, Acme.runtime = {".acme_": "bundle"}, "libacmert"
        Acme.objection = lambda self, found, build: found.devices[0].arch not in build.archs
        lazyaccel.register(Acme())
        from lazyaccel._tools.snapshots import simulate, take
        asked = [lazyaccel.builds("kernels"), lazyaccel.current(package="kernels")]
        with simulate(take()):
            assert lazyaccel.builds("kernels") == asked[0]
        with simulate(built=[lazyaccel.Build("kernels", "acme", archs=("gfx1",))]):
            show([before, *asked, lazyaccel.current(package="kernels")])
    """
    build = {"package": "kernels", "backend": "acme", "toolkit": "4", "archs": ["gfx2"]}
    assert shown(ACME, code) == [[], [build], None, "acme"]


def test_the_framework_is_asked_where_a_scan_cannot_tell(install, machine, stand_in_calls):
    install({"torch/__init__.py": program("fake_torch").read_text(), "torch_acme.py": ""})
    code = """
        Acme.packages = {"torch": "torch_acme"}
        Acme.scan = lambda self, details: Inventory("unknown", "no file shows an Acme card")
        lazyaccel.register(Acme())
        show([lazyaccel.current(package="torch"), lazyaccel.device_count("acme")])
    """
    assert shown(ACME, code, env={"FAKE_TORCH": "acme 3"}) == ["acme", 3]
    assert stand_in_calls() == ["torch"]


def test_the_default_tools_need_no_tool_to_have_been_imported():
    assert shown(ACME, "show(Acme().tools() == lazyaccel.BackendTools())")


@pytest.mark.parametrize(
    "declared",
    [{"libraries": "libacme"}, {"modules": [1]}, {"runtime": None}, {"sections": {".a": "zip"}}],
)
def test_a_malformed_declaration_is_refused_by_name(declared):
    kind = type("Acme", (lazyaccel.Backend,), {"name": "acme", "scan": print, **declared})
    with pytest.raises(TypeError, match=min(declared)):
        lazyaccel.register(kind())
