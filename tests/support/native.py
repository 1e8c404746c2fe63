"""Compiles small libraries and extension modules."""

import subprocess
import sysconfig
from pathlib import Path

import pytest

from . import needs

#: Calls cuInit on a thread of its own, and waits for it.
ON_A_THREAD = """
#include <dlfcn.h>
#include <pthread.h>
static void *start(void *unused) {
    ((int (*)(unsigned))dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuInit"))(0);
    return unused;
}
void start_and_wait(void) {
    pthread_t thread;
    pthread_create(&thread, 0, start, 0);
    pthread_join(thread, 0);
}
"""


def library(path, source, *options):
    needs.compiler()
    path.parent.mkdir(parents=True, exist_ok=True)
    command = ["cc", "-shared", "-fPIC", "-pthread", "-xc", "-", "-xnone", "-o", path]
    subprocess.run([*command, *options, "-ldl"], input=source, text=True, check=True)
    return path


def stand_in(tmp_path_factory, source, soname):
    """A folder that holds one of the C files beside this one, built as `soname`."""
    text = f'#include "{Path(__file__).with_name(source)}"'
    path = tmp_path_factory.mktemp("stand-in") / soname
    return library(path, text, f"-Wl,-soname,{soname},-z,nodelete").parent


def extension(folder, name, declarations, statements, *options):
    """An extension module whose import runs `statements`."""
    headers = Path(sysconfig.get_path("include"))
    if not (headers / "Python.h").exists():
        pytest.skip("needs Python's headers")
    source = f"""
        #include <Python.h>
        {declarations}
        static PyModuleDef definition = {{PyModuleDef_HEAD_INIT, "{name}"}};
        PyMODINIT_FUNC PyInit_{name}(void) {{ {statements} return PyModule_Create(&definition); }}
    """
    return library(folder / f"{name}.so", source, f"-I{headers}", *options)
