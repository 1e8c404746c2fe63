"""A machine that exists only as a snapshot, and what doctor says of it."""

import copy
import re

import lazyaccel
from lazyaccel import Build
from lazyaccel._backends.cuda import _libcuda, _nvml
from lazyaccel._tools.doctor import findings, summary
from lazyaccel._tools.snapshots._format import blank
from lazyaccel.testing import simulate

from . import vendors
from .machine import GTX_1080, H100, L4, RTX_5090, V100, Machine, gpu_address, gpu_uuid

CUDA_13 = ("sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120")
TORCH_13 = Build("torch", "cuda", "13.0", CUDA_13)
TORCH_12 = Build("torch", "cuda", "12.4", ("sm_50", "sm_60", "sm_70", "sm_80", "sm_90"))
RADEON_TORCH = Build("torch", "rocm", "7.0", ("gfx90a", "gfx1030", "gfx1100"))
CAPABILITIES = {GTX_1080: [6, 1], V100: [7, 0], L4: [8, 9], H100: [9, 0], RTX_5090: [12, 0]}
DRIVERS = {"470.256.02": "11.4", "535.183.01": "12.2", "570.86.10": "12.8", "580.65.06": "13.0"}
DRIVERS["595.45.04"] = "13.2"
R470, R535, R570, R580, R595 = DRIVERS
DOCKER, WSL = ".dockerenv", "dev/dxg"


class Computer(Machine):
    """A machine that is laid out in a snapshot, with its children's answers."""

    def __init__(self, *paths, platform="linux"):
        self.snapshot = blank() | {"platform": platform}
        for path in paths:
            self.write(path)

    def write(self, path, text=""):
        self.snapshot["files"][path] = text

    def link(self, path, target):
        self.snapshot["links"][path] = target

    def answer(self, key, value):
        self.snapshot["answers"][key] = {"value": value}
        return self

    def with_gpus(self, *models, driver=R580):
        if WSL not in self.snapshot["files"]:
            self.nvidia(list(models), version=driver)
        self.listed = [
            {"name": model, "uuid": gpu_uuid(n), "memory": 1 << 30, "pci_address": gpu_address(n)}
            | {"minor": n, "capability": CAPABILITIES[model], "instances": None}
            for n, model in enumerate(models)
        ]
        self.answer(
            _nvml.ANSWER, {"driver_version": driver, "gpus": self.listed, "unreachable": []}
        )
        library = {"state": "found", "path": "/lib/libcuda.so.1", "cuda_version": DRIVERS[driver]}
        return self.answer(_libcuda.ANSWER, library)

    def with_radeons(self, *versions):
        vendors.amd(self, len(versions))
        for node, version in enumerate(versions, 1):
            path = f"{vendors.KFD_NODES}/{node}/properties"
            self.write(path, self.snapshot["files"][path].replace("90010", str(version), 1))
        return self

    def without_libraries(self):
        self.answer(_nvml.ANSWER, {"error": "gone", "state": "unknown", "library_missing": True})
        return self.answer(_libcuda.ANSWER, {"state": "missing", "detail": "no such file"})


class Report:
    def __init__(self, computer, *built, cpu=(), facts=(), **env):
        with simulate(copy.deepcopy(computer.snapshot), built=built, env=env):
            modules = lazyaccel.files.machine()._snapshot["modules"]
            modules.update(dict.fromkeys(cpu, True))
            lazyaccel.files.machine()._snapshot["packages"].update(facts)
            lazyaccel.files.machine()._snapshot["left_open"] = ["facts"]  # as in a model
            found = findings()
            self.current, self.summary = lazyaccel.current(), summary(found)
        self.faults = [each.code for each in found if each.is_fault]
        self.notes = [each.code for each in found if not each.is_fault]
        self.text = " ".join(f"{each.problem} {each.advice}" for each in found)

    def says(self, pattern):
        return bool(re.search(pattern, self.text))
