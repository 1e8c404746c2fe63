"""doctor's commands are followed with the real installers, over stand-ins in local folders."""

import hashlib
import importlib.util
import io
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import venv
import zipfile
from pathlib import Path

import pytest

from lazyaccel._tools.environment import _owners
from lazyaccel._tools.environment.indexes import ADDRESS
from support import needs
from support.binaries import cuda_library, elf
from support.machine import V100
from support.running import HOME

pytestmark = [needs.linux, pytest.mark.slow]
SITE = Path(sysconfig.get_path("purelib", vars={"base": "/x"})).relative_to("/x")
TOOLKITS = {"": "13.2", "cpu": None, "cu126": "12.6", "cu130": "13.0"}
# As the real ones do, a torchvision refuses any torch but its own.
VISION = "import torch; assert (torch.release, torch.version.cuda) == {!r}\n"


def torch_and_vision(minor, label):
    """Two distributions, each as its name, its version, its files and its requirements."""
    cuda, local = TOOLKITS[label], f"+{label}" * bool(label)
    torch = {
        "torch/__init__.py": f"from . import version\nrelease = {minor}\n",
        "torch/version.py": f"cuda = {cuda!r}\n",
    }
    vision = {
        "torchvision/__init__.py": VISION.format((minor, cuda)),
        "torchvision/_C.so": cuda_library("sm_70", "sm_90") if cuda else elf({}),
    }
    yield "torch", f"2.{minor}.0{local}", torch, []
    yield "torchvision", f"0.{minor + 15}.0{local}", vision, [f"torch==2.{minor}.0"]


def with_metadata(name, version, files, requirements):
    info = f"{name.replace('-', '_')}-{version}.dist-info"
    headers = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    headers += (f"Requires-Dist: {each}" for each in requirements)
    files = files | {
        f"{info}/METADATA": "\n".join(headers) + "\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    record = "".join(f"{path},,{len(data)}\n" for path, data in files.items())
    return info, files | {f"{info}/RECORD": f"{record}{info}/RECORD,,\n"}


def publish(index, name, version, files, requirements=()):
    info, files = with_metadata(name, version, files, requirements)
    wheel = index / name / info.replace(".dist-info", "-py3-none-any.whl")
    wheel.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(wheel, "w") as archive:
        for path, data in files.items():
            archive.writestr(path, data)
    with (wheel.parent / "index.html").open("a") as page:
        page.write(f'<a href="{wheel.name}">{wheel.name}</a>\n')


def publish_for_conda(channel, name, version, build, files, depends):
    about = {"name": name, "version": version, "build": build, "build_number": 0}
    about |= {"depends": depends, "subdir": "noarch"}
    files = {f"{SITE}/{path}": data for path, data in files.items()}
    files |= {"info/files": "\n".join(files), "info/index.json": json.dumps(about)}
    package = channel / f"noarch/{name}-{version}-{build}.tar.bz2"
    package.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(package, "w:bz2") as archive:
        for path, data in files.items():
            entry = tarfile.TarInfo(path)
            entry.size = len(data := data if isinstance(data, bytes) else data.encode())
            archive.addfile(entry, io.BytesIO(data))
    return package.name, about | {"sha256": hashlib.sha256(package.read_bytes()).hexdigest()}


@pytest.fixture(scope="session")
def indexes(tmp_path_factory):
    top = tmp_path_factory.mktemp("indexes")
    for label, minors in {"": [16], "cpu": [14, 16], "cu126": [13, 14], "cu130": [15]}.items():
        for each in (each for minor in minors for each in torch_and_vision(minor, label)):
            publish(top / (label or "pypi"), *each)
    for label, version in (("pypi", "2"), ("cu126", "1")):  # PyTorch's indexes hold old copies.
        publish(top / label, "requests", version, {"requests.py": ""})
    publish(top / "pypi", "model", "1", {"model.py": ""}, ["torchvision"])
    files = {"kernels/__init__.py": "", "kernels/_C.so": cuda_library("sm_70")}
    publish(top / "pypi", "kernels", "1", files, ["torch==2.13.0"])
    for name in ("onnxruntime", "onnxruntime-gpu"):
        files = {"onnxruntime/__init__.py": "", "onnxruntime/core.so": name}
        publish(top / "pypi", name, "1", files)

    channel, listed = top / "channel", []
    for label, build, depends in (("cpu", "cpu_0", []), ("cu126", "cuda126_0", ["cuda-version"])):
        for name, version, files, requirements in torch_and_vision(14, label):
            version = version.partition("+")[0]
            info, files = with_metadata(name, version, files, requirements)
            files[f"{info}/INSTALLER"] = "conda\n"
            name = "pytorch" if name == "torch" else name
            listed.append(publish_for_conda(channel, name, version, build, files, depends))
    listed.append(publish_for_conda(channel, "cuda-version", "12.6", "0", {}, []))
    (channel / "noarch/repodata.json").write_text(json.dumps({"packages": dict(listed)}))
    return top


class Environment:
    """A virtual environment beside a V100, which only the cu126 builds have code for."""

    def __init__(self, folder, indexes):
        self.folder, self.indexes, self.prefix = folder, indexes, folder / ".venv"
        tools = folder / "tools"
        tools.mkdir()
        for module in ("packaging", "pip"):
            needs.module(module)
            (tools / module).symlink_to(Path(importlib.util.find_spec(module).origin).parent)
        pypi = (indexes / "pypi").as_uri()
        self.env = {k: v for k, v in os.environ.items() if not re.match("UV|PIP|CONDA|MAMBA", k)}
        self.env |= {
            "PATH": f"{self.prefix}/bin:{sysconfig.get_path('scripts')}:{os.environ['PATH']}",
            "PYTHONPATH": f"{HOME}:{tools}",
            "HOME": str(folder.parent),
            "VIRTUAL_ENV": str(self.prefix),
            "PIP_INDEX_URL": pypi,
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
            "UV_DEFAULT_INDEX": pypi,
            "UV_OFFLINE": "1",
            "UV_CACHE_DIR": str(folder / "cache"),
            "MAMBA_ROOT_PREFIX": str(folder / "mamba"),
            "CONDA_OVERRIDE_CUDA": "12.6",  # in place of asking a driver
            "MAMBA_ALWAYS_YES": "true",
        }

    def run(self, command):
        command = command.replace("conda-forge", f"{self.indexes}/channel --override-channels")
        program, *words = shlex.split(command.replace(ADDRESS, self.indexes.as_uri()))
        if not shutil.which(program, path=self.env["PATH"]) and program != "pip":
            pytest.skip(f"needs {program}")
        start = ["python", "-m", "pip"] if program == "pip" else [program]
        options = {"cwd": self.folder, "env": self.env, "capture_output": True, "text": True}
        done = subprocess.run([*start, *words], **options)
        assert done.returncode == 0 or words[-1] == "--json", (done.stdout + done.stderr)[-2000:]
        return done.stdout

    def findings(self):
        report = json.loads(self.run(f"{self.prefix}/bin/python -m lazyaccel doctor --json"))
        return [f for f in report["findings"] if f["package"] or f["code"] == "not-built"]

    def follow(self, code):
        """Run the commands of the first finding, see that none is left, and return its advice."""
        finding = self.findings()[0]
        assert finding["code"] == code
        for command in re.findall(r"(?:Run|then) `(.*?)`", finding["advice"]):
            self.run(command)
        assert self.findings() == []
        return finding["advice"]

    def torch(self, runner=""):
        code = "import torch, torchvision; print(torch.release, torch.version.cuda)"
        python = f"{runner} python" if runner else self.prefix / "bin/python"
        return self.run(f"{python} -c '{code}'").split()

    def leave(self):
        """Go on from a shell in which the environment is not active."""
        self.folder = self.folder.parent
        self.env["PATH"] = self.env["PATH"].partition(":")[2]
        del self.env["VIRTUAL_ENV"]

    def make_project(self, *requirements, settings=""):
        text = f'[project]\nname = "demo"\nversion = "1"\ndependencies = {list(requirements)}\n'
        text += 'requires-python = ">=3.10"\n' + settings.replace(ADDRESS, self.indexes.as_uri())
        (self.folder / "pyproject.toml").write_text(text)
        self.run(f"uv sync --python {sys.executable}")


@pytest.fixture
def environment(tmp_path, indexes, machine):
    machine.nvidia([V100])
    (tmp_path / "project").mkdir()
    return Environment(tmp_path / "project", indexes)


@pytest.mark.parametrize("installer", [pytest.param("pip", marks=pytest.mark.full), "uv pip"])
def test_torch_is_replaced_together_with_torchvision(environment, installer):
    if installer == "pip":
        venv.create(environment.prefix, symlinks=True)
    else:
        environment.run(f"uv venv --python {sys.executable}")
    option = "--index-url" if installer == "pip" else "--index"
    environment.run(f"{installer} install torch torchvision {option} {ADDRESS}/cpu")
    advice = environment.follow("not-built")
    assert environment.torch() == ["14", "12.6"]
    assert advice.startswith(f"Run `{installer} ")
    assert "downgrades torch 2.16.0+cpu" in advice


CPU_SOURCES = f"""
[tool.uv.sources]
torch = {{ index = "cpu" }}
torchvision = {{ index = "cpu" }}
[[tool.uv.index]]
name = "cpu"
url = "{ADDRESS}/cpu"
explicit = true
"""


@pytest.mark.parametrize(
    ("requirements", "settings", "code"),
    [
        (["torch>=2.16", "torchvision>=0.31"], "", "no-code"),
        (["model"], "", "no-code"),
        (["torch", "torchvision", "model"], CPU_SOURCES, "not-built"),
        (["torch>=2.16"], '[dependency-groups]\ndev = [\n  "torchvision>=0.31",\n]', "no-code"),
    ],
    ids=["lower bounds", "brought by another", "another index", "in a group"],
)
def test_the_cure_outlasts_uv_run(environment, requirements, settings, code):
    environment.make_project(*requirements, settings=settings)
    environment.follow(code)
    assert environment.torch("uv run") == ["14", "12.6"]


@pytest.mark.parametrize("tool", [pytest.param("pip", marks=pytest.mark.full), "uv pip", "uv add"])
def test_the_cure_reaches_an_environment_that_is_not_active(environment, tool):
    if tool == "uv add":
        environment.make_project("torch", "torchvision")
    else:
        venv.create(environment.prefix, symlinks=True)
        environment.run(f"{tool} install torch torchvision")
    environment.leave()
    assert str(environment.prefix.parent) in environment.follow("no-code")
    assert environment.torch() == ["14", "12.6"]


def test_what_to_do_if_the_index_hides_another_package(environment):
    environment.make_project("torch", "torchvision", "requests>=2")
    advice = environment.findings()[0]["advice"]
    remove, add = re.findall(r"(?:Run|then) `(.*?)`", advice)
    environment.run(remove)
    with pytest.raises(AssertionError, match="requests"):
        environment.run(add)
    assert all(words in advice for words in ("without --index", "explicit = true", "sources"))
    with (environment.folder / "pyproject.toml").open("a") as project:
        project.write(
            CPU_SOURCES.replace(ADDRESS, environment.indexes.as_uri()).replace("cpu", "cu126")
        )
    environment.run(add.partition(" --index")[0])
    assert environment.torch("uv run") == ["14", "12.6"]


@pytest.mark.parametrize(
    ("text", "groups"),
    [
        ('[project]\nkeywords = ["torch"]\ndependencies = [\n# "torch",\n"torchvision"]', []),
        ("[project]\ndependencies = [\n  'numpy',\n  'Torch>=2',  # why\n]", [""]),
        ('[build-system]\nrequires = ["torch"]\n[tool.uv]\nconstraints = ["torch"]', []),
        (
            '[project.optional-dependencies]\ncpu = ["torch"]\ncu130 = [\n"torch"]',
            ["--optional=cpu", "--optional=cu130"],
        ),
    ],
)
def test_where_a_project_lists_a_package(text, groups):
    assert list(_owners._groups("torch", text)) == groups


def test_a_deleted_library_is_restored_in_a_uv_project(environment):
    environment.make_project("onnxruntime")
    core = environment.prefix / SITE / "onnxruntime/core.so"
    core.unlink()
    code = "from lazyaccel._tools.environment.installers import restore"
    code += "; print(restore('onnxruntime', '1'))"
    environment.run(environment.run(f'python -c "{code}"').strip("`\n"))
    assert core.exists()


def test_rival_wheels_in_a_uv_project(environment):
    environment.make_project("onnxruntime", "onnxruntime-gpu")
    core = environment.prefix / SITE / "onnxruntime/core.so"
    core.unlink()  # uv installs both at once, so either may have come last.
    core.write_text("onnxruntime")
    (finding,) = (each for each in environment.findings() if each["package"])
    for command in re.findall("`(.*?)`", finding["advice"]):
        environment.run(command)
    environment.run("uv sync")
    assert core.read_text() == "onnxruntime-gpu"


@pytest.mark.parametrize(
    ("vision", "code"),
    [
        (f"torchvision==0.29.0 --index {ADDRESS}/cpu", "not-built"),
        (f"torchvision==0.28.0 --index {ADDRESS}/cu126", "unmet-requirement"),
    ],
)
def test_torchvision_is_matched_to_the_torch_that_works(environment, vision, code):
    environment.run(f"uv venv --python {sys.executable}")
    environment.run(f"uv pip install torch --index {ADDRESS}/cu126")
    environment.run(f"uv pip install --no-deps {vision}")
    environment.follow(code)
    assert environment.torch() == ["14", "12.6"]


def test_torchvision_follows_the_torch_that_an_extension_needs(environment):
    environment.run(f"uv venv --python {sys.executable}")
    environment.run(f"uv pip install torch torchvision --index {ADDRESS}/cu126")
    environment.run("uv pip install --no-deps kernels")
    assert "downgrades torch" in environment.follow("unmet-requirement")
    assert environment.torch() == ["13", "12.6"]


def test_condas_packages_are_replaced_by_conda(environment):
    cpu_builds = "pytorch=*=cpu* torchvision=*=cpu*"
    environment.run(f"micromamba create -p {environment.prefix} -c conda-forge {cpu_builds}")
    venv.create(environment.prefix, symlinks=True)  # in place of conda's own Python
    assert environment.follow("not-built").startswith("Run `micromamba install")
    assert environment.torch() == ["14", "12.6"]


@pytest.mark.full
def test_the_cure_is_written_into_a_pixi_project(environment):
    environment.prefix = environment.folder / ".pixi/envs/default"
    environment.env["PATH"] = f"{environment.prefix}/bin:{environment.env['PATH']}"
    environment.run(f"pixi init -c {environment.indexes.as_uri()}/channel")
    environment.run("pixi add pytorch=*=cpu* torchvision=*=cpu*")
    venv.create(environment.prefix, symlinks=True)
    environment.follow("not-built")
    assert environment.torch("pixi run") == ["14", "12.6"]
