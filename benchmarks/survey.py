"""Counts the popular imports that defer() keeps forkable, beside torch's own variable.

    pip install . --requirement .ci/wheels.txt
    micromamba create --prefix compat --channel conda-forge cuda-compat=13.2.0
    python benchmarks/survey.py --libcuda compat/cuda-compat [IMPORT ...]

It needs Linux, a C compiler and no NVIDIA driver. It installs survey.txt in an environment of its
own, on top of this Python's packages, and exits 1 if the bar is missed.

"Forkable" is measured with NVIDIA's libcuda and a simulated GPU: a child forked after the import
must survive cuInit. "Configured" is measured on the tests' stand-in H100, where the driver starts:
every module-level setting of every package must be what it is there without defer().
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent / "tests"))

from lazyaccel.testing import simulate  # noqa: E402
from support import h100  # noqa: E402
from support.running import program, run  # noqa: E402

BAR = 12
IMPORTS = {
    "bitsandbytes": "import bitsandbytes",
    "torchao": "import torchao",
    "transformers": "from transformers import Trainer",
    "peft": "import peft",
    "trl": "from trl import SFTTrainer",
    "sentence-transformers": "import sentence_transformers",
    "monai": "import monai",
    "liger": "import liger_kernel.transformers",
    "xformers": "import xformers.ops",
    "fla": "import fla.ops",
    "spacy": "import spacy",
    "flashinfer": "import flashinfer",
    "diffusers": "from diffusers import StableDiffusionPipeline",
    "torch_geometric": "import torch_geometric",
    "unsloth": "import unsloth",
}
# cupy has a cudart built in, which cannot start on a stand-in. There, torch's counts for it.
ON_THE_STAND_IN = {
    "import spacy": "import cupy, torch\n"
    "cupy.cuda.runtime.getDeviceCount = torch._C._cuda_getDeviceCount\n"
}


def install(folder):
    """Returns a Python that has survey.txt, and after it all that this one has."""
    python = folder / "bin/python"
    if not python.exists():
        venv.create(folder)
    (packages,) = folder.glob("lib/*/site-packages")
    outer = [entry for entry in sys.path if entry.endswith("site-packages")]
    # cupy looks for NVIDIA's libraries under site.PREFIXES.
    prefixes = f"import site; site.PREFIXES += {[str(Path(each).parents[2]) for each in outer]}"
    (packages / "outer.pth").write_text("\n".join([str(HERE.parent), *outer, prefixes]))
    pip = [python, "-m", "pip", "install", "--quiet", "--no-deps"]
    subprocess.run([*pip, "--requirement", HERE / "survey.txt"], check=True)
    return python


class Survey:
    def __init__(self, python, libcuda, folder):
        self.python, self.folder, self.stand_in = python, folder, h100.build(folder)
        self.real = {
            "LD_LIBRARY_PATH": f"{libcuda}:{folder / 'nvml'}",
            "STAND_IN_NVML_DEVICES": self.stand_in["STAND_IN_NVML_DEVICES"],
            "TRITON_LIBCUDA_PATH": libcuda,
        }
        (folder / "ldconfig").symlink_to("/bin/true")  # unsloth would run the real one.
        os.environ.update(
            PATH=f"{folder}:{os.environ['PATH']}",
            HOME=str(folder),
            CUDA_MPS_PIPE_DIRECTORY=str(folder),
            HF_HUB_OFFLINE="1",
            LAZYACCEL_TIMEOUT="120",
            PYTHONHASHSEED="0",
        )

    def report(self, source, env, *words):
        (path := self.folder / "report.json").unlink(missing_ok=True)
        options = {"python": self.python, "env": env, "cwd": self.folder, "timeout": 900}
        done = run(program("import_report"), path, source, *words, **options)
        if not path.exists():
            return {"error": f"exit {done.returncode}", "child": None, "settings": {}}
        return json.loads(path.read_text())

    def is_forkable(self, source, *words, **env):
        with simulate(cuda=1):
            report = self.report(source, {**self.real, **env}, *words)
        return not report["error"] and report["child"] == "survived"

    def objection(self, source):
        """Why the import is not cured, or None."""
        plain_source = ON_THE_STAND_IN.get(source, "") + source
        plain = self.report(plain_source, self.stand_in)
        if plain["error"]:
            return f"it fails on the stand-in even without defer(): {plain['error']}"
        if plain["result"] == 0:
            return "it starts nothing even without defer()"
        deferred = self.report(source, self.stand_in, "defer")
        if deferred["error"]:
            return f"it fails under defer(): {deferred['error']}"
        if deferred["result"] != 0 or not self.is_forkable(source, "defer"):
            return "it starts CUDA"
        changed = differences(plain, deferred)
        for _ in range(3):  # Some values, such as times, differ between any two runs.
            if changed:
                changed -= differences(plain, self.report(plain_source, self.stand_in))
        listed = ", ".join(sorted(changed)[:8])
        return f"forkable, but {len(changed)} settings differ: {listed}" if changed else None


def differences(one, other):
    first, second = one["settings"], other["settings"]
    return {name for name in first.keys() | second.keys() if first.get(name) != second.get(name)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", metavar="IMPORT", help=", ".join(IMPORTS))
    parser.add_argument("--libcuda", required=True, type=Path, help="the folder of libcuda.so.1")
    parser.add_argument("--environment", type=Path, default=HERE.parent / ".ci/work/survey")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - IMPORTS.keys():
        parser.error(f"unknown imports: {', '.join(unknown)}")
    if not (arguments.libcuda / "libcuda.so.1").exists():
        parser.error(f"{arguments.libcuda} holds no libcuda.so.1")
    names, python = arguments.names or IMPORTS, install(arguments.environment.resolve())
    by_variable = by_defer = 0
    with tempfile.TemporaryDirectory() as folder:
        survey = Survey(python, arguments.libcuda.resolve(), Path(folder))
        print(f"{'import':22} {'variable':9} defer()")
        for name in names:
            is_forkable = survey.is_forkable(IMPORTS[name], PYTORCH_NVML_BASED_CUDA_CHECK="1")
            objection = survey.objection(IMPORTS[name])
            by_variable, by_defer = by_variable + is_forkable, by_defer + (not objection)
            peer = "forkable" if is_forkable else "no"
            print(f"{name:22} {peer:9} {objection or 'forkable, configured the same'}", flush=True)
    print(f"Of {len(names)}: the variable {by_variable}, defer() {by_defer} (bar: {BAR} of 15)")
    return 0 if len(names) - by_defer <= len(IMPORTS) - BAR else 1


if __name__ == "__main__":
    sys.exit(main())
