"""doctor's findings and advice fit the GPU, the driver, the platform and the packages together."""

import pytest

import lazyaccel
from lazyaccel import Build
from lazyaccel._backends.cuda import _nvml
from lazyaccel._tools.doctor import _loading, findings
from lazyaccel._tools.vendors.xpu import LIBRARIES
from lazyaccel.testing import simulate
from support import vendors
from support.computer import (
    CAPABILITIES,
    CUDA_13,
    DOCKER,
    R470,
    R535,
    R570,
    R580,
    R595,
    RADEON_TORCH,
    TORCH_12,
    TORCH_13,
    WSL,
    Computer,
    Report,
)
from support.machine import GTX_1080, H100, L4, RTX_5090, V100, gpu_address, gpu_uuid

NAMELESS = dict.fromkeys(
    ("name", "uuid", "memory", "pci_address", "minor", "capability", "instances")
)


# NVIDIA's builds


@pytest.mark.parametrize(
    ("gpu", "driver", "build", "index"),
    [
        (GTX_1080, R580, TORCH_13, "cu126"),
        (V100, R535, TORCH_13, "cu126"),
        (V100, R535, TORCH_13.replace(archs=None), "cu126"),
        (GTX_1080, R470, TORCH_13, "cu118"),
        (RTX_5090, R570, TORCH_12, "cu128"),
        (RTX_5090, R580, TORCH_12, "cu130"),
    ],
)
def test_a_wheel_with_no_code_for_the_card(gpu, driver, build, index):
    report = Report(Computer().with_gpus(gpu, driver=driver), build)
    assert (report.faults, report.notes, report.current) == (["no-code"], [], None)
    assert "sm_{}{} ({})".format(*CAPABILITIES[gpu], gpu) in report.text
    assert f"/whl/{index}`" in report.text
    assert "upgrade" not in report.text.lower()


def test_a_miss_is_a_fault_beside_a_framework_that_fits():
    report = Report(Computer().with_gpus(V100), TORCH_13, Build("cupy", "cuda", "12"))
    assert (report.faults, report.current) == (["no-code"], "cuda")


def test_one_card_of_two_is_missed():
    computer = Computer().with_gpus(GTX_1080, L4)
    assert Report(computer, TORCH_13).faults == ["no-code"]  # whichever the driver puts first
    report = Report(computer, TORCH_13, CUDA_DEVICE_ORDER="PCI_BUS_ID")
    assert (report.faults, report.current) == (["no-code"], "cuda")
    assert all(words in report.text for words in ("cu126", "set CUDA_VISIBLE_DEVICES=1."))
    assert Report(computer, TORCH_13, CUDA_VISIBLE_DEVICES=gpu_uuid(1)).faults == []


def test_no_wheel_serves_both_cards():
    report = Report(Computer().with_gpus(GTX_1080, RTX_5090), TORCH_13)
    assert 'compile it for "6.1;12.0"' in report.text


@pytest.mark.parametrize(
    ("marks", "gpu", "says", "has_compat"),
    [
        ([], L4, "upgrade the driver to 580", True),
        ([], RTX_5090, "upgrade the driver to 580", False),
        ([DOCKER], H100, "upgrade the host's driver", True),
        ([WSL], L4, "upgrade the Windows driver", False),
    ],
)
def test_a_driver_too_old(marks, gpu, says, has_compat):
    report = Report(Computer(*marks).with_gpus(gpu, driver=R570), TORCH_13)
    assert (report.faults, says in report.text) == (["build-too-new"], True)
    assert ("cuda-compat" in report.text) == has_compat
    assert ("cu128" if gpu == RTX_5090 else "cu126") in report.text


@pytest.mark.parametrize(
    ("package", "gpu", "driver", "says"),
    [
        ("torch", H100, R580, "cu130"),
        ("torch", V100, R580, "cu126"),
        ("jax", H100, R580, "jax[cuda13]"),
        ("jax", V100, R580, "jax[cuda12]"),
        ("jax", V100, R470, "first upgrade the driver to 525"),
        ("onnxruntime", L4, R580, '`pip install "onnxruntime-gpu[cuda,cudnn]"`'),
        ("onnxruntime", L4, R535, "onnxruntime-gpu for CUDA 12"),
    ],
)
def test_what_replaces_a_cpu_wheel(package, gpu, driver, says):
    report = Report(Computer().with_gpus(gpu, driver=driver), cpu=[package])
    assert (report.faults, says in report.text) == (["not-built"], True)


@pytest.mark.parametrize(
    ("build", "says"),
    [
        (Build("jax", "cuda", "13"), "-y jax jax-cuda13-plugin jax-cuda13-pjrt`, then"),
        (Build("cupy", "cuda", "13"), "-y cupy-cuda13x cupy`, then `pip install cupy-cuda12x`"),
        (Build("torchvision", "cuda", "13", CUDA_13), "install torch torchvision --index-url"),
        (Build("vllm", "cuda", "12", ("sm_80",)), "may need a newer GPU"),
        (
            Build("vllm", "cuda", "12", ("sm_60",)),
            'another release of vllm, or compile it for "7.0"',
        ),
    ],
)
def test_what_replaces_a_build_with_no_code(build, says):
    assert says in Report(Computer().with_gpus(V100), build).text


def test_where_only_a_driver_helps_no_build_is_offered():
    report = Report(
        Computer().with_gpus(GTX_1080, driver=R470), Build("tensorflow", "cuda", "12.5")
    )
    assert (report.faults, "pip" in report.text) == (["build-too-new"], False)
    assert "525 or later (580 is the last for this GPU)" in report.text


@pytest.mark.parametrize(
    ("toolkit", "archs", "faults"),
    [
        ("12.8", ("sm_80", "compute_80"), ["build-too-new"]),
        ("12.8", ("sm_90", "compute_80"), []),
        ("12.2", ("compute_80",), []),
        ("11.8", ("compute_80",), []),
        ("12", ("compute_80",), []),
    ],
)
def test_ptx_needs_a_driver_as_new_as_its_toolkit(toolkit, archs, faults):
    report = Report(Computer().with_gpus(H100, driver=R535), Build("torch", "cuda", toolkit, archs))
    assert (report.faults, "error 222" in report.text) == (faults, bool(faults))


@pytest.mark.parametrize(
    ("driver", "version", "notes"),
    [(R535, "13.1.1", ["build-too-new"]), (R535, "12.9.4", []), (R580, "13.1.1", [])],
)
def test_cuda_python_that_is_newer_than_the_driver(driver, version, notes):
    computer, facts = Computer().with_gpus(L4, driver=driver), {"version:cuda-python": version}
    report = Report(computer, Build("cuda-python", "cuda"), facts=facts)
    assert (report.faults, report.notes, report.current) == ([], notes, "cuda")
    assert ('"cuda-python==12.*"' in report.text) == bool(notes)


@pytest.mark.parametrize(
    ("gpu", "driver", "versions", "says"),
    [
        (L4, R595, {"torch": "2.16.0"}, "torch --index-url .*cu132`.$"),
        (L4, R595, {"torch": "2.11.0", "torchaudio": "2.11.0"}, "torch torchaudio --index-url"),
        (L4, R580, {"torch": "2.16.0"}, "cu130`. This downgrades torch 2.16.0, unless"),
        (V100, R580, {"torch": "2.15.1"}, "cu126`.*This downgrades torch 2.15.1"),
        (V100, R580, {"torch": "2.14.1"}, "cu126`.*up to torch 2.14.$"),
    ],
)
def test_the_index_and_whether_it_downgrades(gpu, driver, versions, says):
    facts = {f"version:{name}": version for name, version in versions.items()}
    assert Report(Computer().with_gpus(gpu, driver=driver), cpu=["torch"], facts=facts).says(says)


@pytest.mark.parametrize(
    ("tool", "says"),
    [
        ("pixi", 'system-requirements add cuda 13`, then `pixi add "pytorch=.=.cuda."'),
        ("uv-pixi", "torch = { index = .*cu130.*pypi-dependencies"),
        ("conda", "`conda install -c conda-forge .* -p '/a b; c'`"),
        ("poetry", "`pip install torch .*same change in poetry's files"),
        ("rm -r", "`pip install torch "),
    ],
)
def test_a_snapshot_knows_the_installer(tool, says):
    facts = {"installer:torch": [tool, "/a b; c" * (tool == "conda"), "removable", ""]}
    assert Report(Computer().with_gpus(L4), cpu=["torch"], facts=facts).says(says)


def test_no_command_rewrites_one_of_a_projects_rival_extras():
    facts = {"installer:torch": ["uv-project", "", "repeated", "--optional=cpu"]}
    report = Report(Computer().with_gpus(L4), cpu=["torch"], facts=facts)
    assert (report.says("Sync the extra.*cu130"), report.says("uv add")) == (True, False)


def test_an_extensions_miss_is_a_note():
    extensions = [
        Build("flash_attn", "cuda", "12", ("sm_80", "sm_90")),
        Build("xformers", "cuda", "12", ("compute_80",)),
        Build("aiter", "rocm", None, ("gfx942",)),
    ]
    report = Report(Computer().with_gpus(RTX_5090), TORCH_13, *extensions)
    assert (report.faults, report.notes) == ([], ["no-code", "not-built"])
    assert "flash_attn has no code for sm_120" in report.text
    assert "aiter is for rocm" in report.text
    assert "xformers" not in report.text


@pytest.mark.parametrize(
    ("archs", "cpu", "faults"),
    [
        (("sm_86",), "onnxruntime", []),
        (("sm_90",), "onnxruntime", ["not-built"]),
        (("sm_86",), "torch", ["not-built"]),  # Nothing says that it works without torch.
    ],
)
def test_a_package_that_uses_the_gpu_excuses_a_cpu_wheel(archs, cpu, faults):
    report = Report(Computer().with_gpus(L4), Build("ctranslate2", "cuda", "12", archs), cpu=[cpu])
    assert report.faults == faults
    assert report.summary.startswith("Found 1" if faults else "No fault. ctranslate2 can use cuda.")


@pytest.mark.parametrize(
    ("requirement", "expected"),
    [("torch>=2.4", False), ("numpy", True), ('torch; extra == "convert"', True)],
)
def test_its_metadata_says_whether_a_package_needs_a_framework(install, requirement, expected):
    install(
        {
            "kernels/__init__.py": "",
            "kernels_gpu-1.dist-info/METADATA": f"Requires-Dist: {requirement}\n",
        }
    )
    assert _loading.stands_alone("kernels") is expected


def test_no_fault_says_what_was_checked():
    report = Report(Computer().with_gpus(L4), TORCH_13, Build("jax", "cuda", "13"))
    assert report.summary.split("\n") == [
        "No fault. This process would use cuda, with 1 device.",
        "Checked: the driver, the permissions and the masks; the device code in torch; the build, "
        "but not the device code, of jax. `lazyaccel verify --package torch` tries it for real.",
        "If only forked workers fail, `lazyaccel check-import MODULE` finds the import to blame.",
    ]


def test_no_fault_offers_no_verify_that_could_not_tell():
    summary = Report(vendors.tpus(Computer()), "tpu").summary
    assert "`lazyaccel verify --package torch`" in summary
    summary = Report(vendors.tpus(Computer()), cpu=["jax", "libtpu"]).summary
    assert "Only its framework can try it for real." in summary


def test_an_override_that_chooses_what_is_not_here():
    summary = Report(Computer(), TORCH_13, LAZYACCEL_BACKEND="cuda").summary
    assert summary.endswith("LAZYACCEL_BACKEND chooses cuda, with no device.")


@pytest.mark.wheels
def test_the_real_wheels_on_an_old_card():
    with simulate(cuda=["V100"]):
        missed = {each.package: each.is_fault for each in findings() if each.code == "no-code"}
    assert (missed["torch"], missed["torchao"]) == (True, False)


# NVIDIA's driver


@pytest.mark.parametrize("unreachable", [[], ["GPU is lost"]])
@pytest.mark.parametrize("count", [1, 3])
def test_a_gpu_that_nvml_omits(count, unreachable):
    computer = Computer().with_gpus(*[H100] * count)
    answer = {"driver_version": R580, "gpus": computer.listed[1:], "unreachable": unreachable}
    report = Report(computer.answer(_nvml.ANSWER, answer), TORCH_13)
    assert (report.faults, report.current) == (["lost"], "cuda" if count > 1 else None)
    assert all(words in report.text for words in (gpu_address(0), "dmesg", *unreachable))


def test_another_jobs_lost_gpu_is_a_note():
    computer = Computer().with_gpus(H100)
    answer = {"driver_version": R580, "gpus": computer.listed, "unreachable": ["GPU is lost"]}
    report = Report(computer.answer(_nvml.ANSWER, answer), TORCH_13)
    assert (report.faults, report.notes, report.current) == ([], ["lost"], "cuda")


@pytest.mark.parametrize(
    "answer",
    [
        {"failure": "gave no answer in 20 s"},
        {"failure": "was killed by SIGSEGV"},
        *({"value": {"error": "No", "state": s}} for s in ("broken", "denied", "no-driver")),
        {"value": {"error": "nvidia-ml-py cannot be imported (no)"}},
        {"value": {"driver_version": None, "gpus": [NAMELESS] * 2, "unreachable": []}},
    ],
)
def test_a_failure_to_learn_details_loses_no_device(answer):
    computer = Computer().with_gpus(L4, L4)
    computer.snapshot["answers"][_nvml.ANSWER] = answer
    with simulate(computer.snapshot, built=[TORCH_13]):
        findings()
        assert [each.arch for each in lazyaccel.devices()] == ["sm_89"] * 2
        assert (lazyaccel.current(), lazyaccel.device_count()) == ("cuda", 2)


@pytest.mark.parametrize("count", [1, 2])
def test_mig_mode_without_an_instance(count):
    computer = Computer().with_gpus(*[H100] * count)
    computer.listed[0]["instances"] = []
    assert Report(computer, TORCH_13).faults == ["mig"]


@pytest.mark.parametrize(
    ("error", "state", "faults", "notes", "says"),
    [
        ("Driver/library version mismatch", "broken", ["library-mismatch"], [], "reboot the host"),
        ("Insufficient Permissions", "denied", ["permission"], [], "label=disable"),
        ("Unknown Error", "broken", ["broken"], [], "Restart the container"),
        (
            "nvidia-ml-py cannot be imported (no)",
            "unknown",
            [],
            ["no-details"],
            "uninstall -y pynvml",
        ),
        ("NVML Shared Library Not Found", "unknown", [], [], ""),
    ],
)
def test_nvml_does_not_start(error, state, faults, notes, says):
    computer = Computer(DOCKER).with_gpus(L4).answer(_nvml.ANSWER, {"error": error, "state": state})
    report = Report(computer, TORCH_13)
    assert (report.faults, report.notes, says in report.text) == (faults, notes, True)


@pytest.mark.parametrize(
    ("marks", "says"),
    [
        ([], "ldconfig"),
        ([".singularity.d"], "--nv"),
        ([DOCKER], "NVIDIA_DRIVER_CAPABILITIES"),
        (["etc/NIXOS"], "hardware.graphics.enable"),
        (["run/opengl-driver/lib/libcuda.so.1"], "Add /run/opengl-driver/lib"),
    ],
)
def test_where_libcuda_comes_from(marks, says):
    report = Report(Computer(*marks).with_gpus(L4).without_libraries())
    assert (report.faults, says in report.text) == (["library-missing"], True)
    assert ("ldconfig" in report.text) == (not marks)


@pytest.mark.parametrize(
    ("model", "driver", "says"),
    [
        (0x102D, None, "branch 470"),
        (0x1B80, "nouveau", "branch 580, the last for this GPU, with the proprietary"),
        (0x2B85, None, "open kernel modules"),
        (0x2330, None, "Install NVIDIA's driver, and reboot"),
        (0x2330, "vfio-pci", "virtual machine"),
    ],
)
def test_which_driver_to_install(model, driver, says):
    computer = Computer()
    computer.pci(gpu_address(0), 0x10DE, model, driver=driver)
    report = Report(computer)
    assert (report.faults, says in report.text) == (["no-driver"], True)


@pytest.mark.parametrize("model", [0x0DE0, 0x1244, 0x1180], ids=["GT 440", "GTX 550", "GTX 680"])
def test_no_driver_is_advised_for_an_antique(model):
    computer = Computer()
    computer.pci(gpu_address(0), 0x10DE, model, driver="nouveau")
    report = Report(computer, cpu=["torch"])
    assert (report.faults, "Install" in report.text) == ([], False)
    computer.pci(gpu_address(1), 0x10DE, 0x2330)
    assert "Install NVIDIA's driver, and reboot" in Report(computer).text


def test_wsl_without_nvidias_libraries():
    report = Report(Computer(WSL).without_libraries(), TORCH_13)
    assert (report.faults, "install NVIDIA's driver in Windows" in report.text) == ([], True)
    report = Report(Computer(WSL, "usr/lib/wsl/lib/libcuda.so.1").without_libraries(), TORCH_13)
    assert (report.faults, report.notes) == (["library-missing"], [])
    assert "Add /usr/lib/wsl/lib" in report.text


def test_a_linux_driver_inside_wsl_is_the_cause():
    computer = Computer(WSL).answer(_nvml.ANSWER, {"error": "Not Loaded", "state": "no-driver"})
    report = Report(computer, TORCH_13)
    assert (report.faults, report.notes) == (["no-driver"], [])
    assert "Remove NVIDIA's Linux driver" in report.text


def test_a_container_that_leaves_no_mark():
    computer = Computer().with_gpus(L4).without_libraries()
    del computer.snapshot["files"]["dev/nvidia0"]
    assert Report(computer, TORCH_13).faults == ["container"]


@pytest.mark.parametrize("marks", [[], [DOCKER]])
def test_only_a_container_is_told_to_restart(marks):
    computer = Computer(*marks).with_gpus(L4)
    computer.snapshot["denied"] = ["dev/nvidiactl"]
    computer.snapshot["facts"]["refusal:/dev/nvidiactl"] = ["cgroup", ""]
    report = Report(computer)
    assert (report.faults, "Restart the container" in report.text) == (["cgroup"], bool(marks))


@pytest.mark.parametrize(("mask", "meant"), [("0-3", "0,1,2,3"), ("0 1", "0,1"), ("1;3", "1,3")])
@pytest.mark.parametrize(
    ("variable", "code"),
    [
        ("CUDA_VISIBLE_DEVICES", "mask-cut-short"),
        ("ZE_AFFINITY_MASK", "mask-cut-short"),
        ("HIP_VISIBLE_DEVICES", "masked"),
    ],
)
def test_a_mask_without_commas(variable, code, mask, meant):
    computer = {
        "CUDA_VISIBLE_DEVICES": Computer().with_gpus(*[L4] * 4),
        "ZE_AFFINITY_MASK": vendors.intel(Computer(), *[vendors.B580] * 4),
        "HIP_VISIBLE_DEVICES": vendors.amd(Computer()),
    }[variable]
    report = Report(computer, **{variable: mask})
    assert (report.faults, f"Write {variable}={meant}:" in report.text) == ([code], True)


@pytest.mark.parametrize(
    ("mask", "meant"),
    [('"0,1"', "0,1"), ("[2, 3]", "2,3"), ("0\uff0c1", "0,1"), ("-1", ""), ("all", ""), ("7", "")],
)
def test_a_mask_with_stray_marks(mask, meant):
    text = Report(Computer().with_gpus(*[L4] * 4), CUDA_VISIBLE_DEVICES=mask).text
    assert (f"Write CUDA_VISIBLE_DEVICES={meant}:" if meant else "Correct or unset") in text


@pytest.mark.parametrize(
    ("backend", "variable", "meant"),
    [("cuda", "CUDA_VISIBLE_DEVICES", "2,0"), ("npu", "ASCEND_RT_VISIBLE_DEVICES", "0,2")],
)
def test_a_corrected_mask_keeps_its_order_where_the_runtime_allows(backend, variable, meant):
    with simulate(**{backend: 4}, env={variable: "[2, 0]"}):
        assert any(f"Write {variable}={meant}:" in each.advice for each in findings())
    with simulate(**{backend: 4}, env={variable: meant}):
        assert lazyaccel.device_count(backend) == 2


def test_a_range_is_right_for_neuron():
    text = Report(vendors.neurons(Computer(), (4, 5)), NEURON_RT_VISIBLE_CORES="0-1").text
    assert ("may be renumbered" in text, "commas" in text) == (True, False)


# AMD


@pytest.mark.parametrize(
    ("version", "code", "runs"),
    [
        (90402, "gfx942", True),
        (90402, "gfx942:xnack-", True),
        (90402, "gfx90a", False),
        (90500, "gfx9-4-generic", True),
        (90010, "gfx9-generic", False),
        (90012, "gfx9-generic", True),
        (100301, "gfx10-1-generic", False),
        (110501, "gfx11-generic", True),
        (120001, "gfx11-generic", False),
        (120500, "gfx12-generic", False),
        (120500, "gfx12-5-generic", True),
        (120001, "amdgcnspirv", True),
    ],
)
def test_which_gfx_code_runs_where(version, code, runs):
    report = Report(Computer().with_radeons(version), Build("torch", "rocm", "7.0", (code,)))
    assert (report.faults, report.current) == (([], "rocm") if runs else (["no-code"], None))


@pytest.mark.parametrize(
    ("version", "override", "faults", "says"),
    [
        (100301, None, ["no-code"], "HSA_OVERRIDE_GFX_VERSION=10.3.0"),
        (110003, None, ["no-code"], "HSA_OVERRIDE_GFX_VERSION=11.0.0"),
        (120001, None, ["no-code"], "more GPUs than PyTorch's."),
        (100301, "10.3.0", [], ""),
        (110000, "11.0.2", ["no-code"], "Unset HSA_OVERRIDE_GFX_VERSION"),
        (120001, "10.3.0", ["bad-override"], "pose as a gfx1030"),
        (90402, "9.0.10", ["bad-override"], "pose as a gfx90a"),
        (110000, "gfx1100", ["broken"], "Unset HSA_OVERRIDE_GFX_VERSION"),
    ],
)
def test_overrides(version, override, faults, says):
    env = {"HSA_OVERRIDE_GFX_VERSION": override} if override else {}
    report = Report(Computer().with_radeons(version), RADEON_TORCH, **env)
    assert (report.faults, says in report.text) == (faults, True)
    assert ("Try its" in report.text) == ("=" in says)


def test_the_override_to_unset_is_named():
    report = Report(
        Computer().with_radeons(110000), RADEON_TORCH, HSA_OVERRIDE_GFX_VERSION_1="11.0.2"
    )
    assert "Unset HSA_OVERRIDE_GFX_VERSION_1:" in report.text


@pytest.mark.parametrize(
    ("build", "says", "has_index"),
    [
        (TORCH_13, "torch is for cuda", True),
        (RADEON_TORCH, "no code for gfx1201", True),
        (
            RADEON_TORCH.replace(toolkit="10.0.1"),
            "AMD's own",
            False,
        ),  # The index has nothing newer.
        (Build("aiter", "rocm", "7", ("gfx942",)), "PYTORCH_ROCM_ARCH", False),
        (Build("jax", "cuda", "13"), "jax-rocm7-plugin", False),
    ],
)
def test_what_to_install_for_a_radeon(build, says, has_index):
    text = Report(Computer().with_radeons(120001), build).text
    assert (says in text, "/whl/rocm10.0`" in text) == (True, has_index)
    assert "CUDA" not in text


@pytest.mark.parametrize("has_zstd", [False, True])
def test_unread_rocm_code_is_told(has_zstd):
    unread = RADEON_TORCH.replace(archs=None)
    report = Report(Computer().with_radeons(100301), unread, facts={"has_zstd": has_zstd})
    assert ("pip install backports.zstd" in report.text) == (not has_zstd)


@pytest.mark.parametrize(
    ("marks", "driver", "says"),
    [
        ([], "vfio-pci", "Unbind it"),
        ([], None, "Install the amdgpu"),
        ([DOCKER], None, "On the host"),
    ],
)
def test_a_radeon_without_its_driver(marks, driver, says):
    computer = Computer(*marks)
    computer.pci(gpu_address(0), 0x1002, 0x744C, driver=driver)
    report = Report(computer, RADEON_TORCH)
    assert (report.faults, says in report.text) == (["no-driver"], True)


def test_no_group_is_advised_for_a_node_that_only_root_may_use():
    computer = Computer().with_radeons(110000)
    computer.snapshot["denied"] = ["dev/kfd"]
    computer.snapshot["facts"]["refusal:/dev/kfd"] = ["mode", ""]
    text = Report(computer).text
    assert ("chmod a+rw /dev/kfd" in text, "usermod" in text) == (True, False)


def test_the_processors_gpu_and_a_card():
    ahead = Computer().with_radeons(100306, 110000)
    report = Report(ahead, RADEON_TORCH)
    assert (report.faults, report.notes) == (["no-code"], ["integrated-first"])
    assert "Set HIP_VISIBLE_DEVICES=1." in report.text
    assert Report(ahead, RADEON_TORCH, HIP_VISIBLE_DEVICES="1").text == ""
    assert "Set ROCR_VISIBLE_DEVICES=1." in Report(ahead, ROCR_VISIBLE_DEVICES="0,1").text
    behind = Report(Computer().with_radeons(110000, 100306), RADEON_TORCH)
    assert (behind.faults, behind.notes) == ([], ["no-code"])


@pytest.mark.parametrize(
    "computer",
    [
        Computer().with_radeons(110500),
        vendors.intel(Computer(), vendors.METEOR_LAKE),
    ],
    ids=["AMD", "Intel"],
)
def test_an_integrated_gpu_with_a_cpu_wheel_is_a_note(computer):
    for report in (Report(computer, cpu=["torch"]), Report(computer, TORCH_13)):
        assert (report.faults, report.notes) == ([], ["not-built"])


# The others


@pytest.mark.parametrize(
    "computer",
    [Computer().with_radeons(80003), vendors.intel(Computer(), 0x4905)],
    ids=["RX 580", "DG1"],
)
def test_a_gpu_that_no_build_supports_is_a_note(computer):
    report = Report(computer, cpu=["torch"])
    assert (report.faults, report.notes, "Install" in report.text) == ([], ["not-built"], False)
    assert report.summary == Report(computer).summary == "No fault. This process would use the CPU."


def test_a_framework_that_has_no_such_build_is_a_note():
    report = Report(vendors.intel(Computer(), vendors.B580), cpu=["onnxruntime"])
    assert (report.faults, "no xpu build of onnxruntime" in report.text) == ([], True)


@pytest.mark.parametrize(("missing", "faults"), [([], []), (["no driver"], ["library-missing"])])
def test_an_xpu_needs_level_zero(missing, faults):
    computer = vendors.intel(Computer(), vendors.B580).answer(LIBRARIES, missing)
    assert Report(computer, Build("torch", "xpu")).faults == faults


@pytest.mark.parametrize(("darwin", "says"), [(21, "torch==2.5"), (22, "torch==2.8"), (25, "")])
def test_a_torch_too_new_for_this_macos(darwin, says):
    mac = Computer(platform="darwin")
    mac.snapshot["facts"] |= {
        "mps.kernel": f"Darwin Kernel Version {darwin}.6.0: RELEASE_ARM64_T8112",
        "mps.chip": ["Apple M2", 1 << 34],
    }
    report = Report(mac, Build("torch", "mps", "14.0"))
    assert (report.faults, report.current) == ((["cannot-run"], None) if says else ([], "mps"))
    assert says in report.text


@pytest.mark.parametrize("built", [[], [RADEON_TORCH], [Build("torch", "xpu")]])
def test_where_nobody_could_look_nothing_is_denied(built):
    windows = Computer(platform="win32")
    windows.snapshot["facts"]["cuda.has_windows_nvml"] = False
    assert "it is not known whether rocm or xpu can be used" in Report(windows, *built).summary


def test_rocm_finds_no_gpu_under_wsl():
    computer = Computer(WSL).without_libraries().answer("rocm.hip", {"gpus": []})
    assert "HSA_ENABLE_DXG_DETECTION=1" in Report(computer, RADEON_TORCH).text
