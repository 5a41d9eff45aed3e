import json
from dataclasses import replace

import onnxruntime as ort
import pytest

import ortkiln
from helpers import our_session, planned_session
from ortkiln.backends.gpu import discovery
from ortkiln.backends.gpu.discovery import GpuInfo, list_gpus, parse_report
from ortkiln.cli import main
from ortkiln.provider import registration
from ortkiln.provider.ranking import rank_devices
from provider.support import SUPPORTED, SUPPORTED_RESULT, X, needs_ort, parse, run_script

needs_vulkan = pytest.mark.skipif(not list_gpus("vulkan"), reason="there is no Vulkan device")
needs_mlx = pytest.mark.skipif(not registration.has_mlx(), reason="MLX is not installed")
short_form = needs_ort(25, "`providers=` finds no plugins")


def entry(address, name, *details):
    return "\n".join(["# ===---===", f"# --device={address}", f"#   {name}", "# ===---===", *details, "", ""])


def gpus(driver, count, software=False):
    return [GpuInfo(driver, index, "card", f"GPU-{index}", software, None) for index in range(count)]


def test_a_report_gives_names_architectures_and_the_best_device_first():
    report = "".join(
        [
            entry("cuda://GPU-a", "NVIDIA H100", "", "- gpu-compute-capability: 9.0", "- gpu-warp-size: 32"),
            entry("cuda://GPU-b", "NVIDIA RTX 5090", "- gpu-compute-capability: 12.0"),
            entry("hip://GPU-c", "AMD Instinct MI300X", "- gpu-arch-name: gfx942:sramecc+:xnack-"),
            entry("local-task://", "default"),
            entry("vulkan://GPU-d", "llvmpipe (Mesa)", "name: llvmpipe", "type: cpu"),
            entry("vulkan://GPU-e", "Iris", "type: integrated-gpu"),
            entry("vulkan://GPU-f", "Radeon", "type: discrete-gpu"),
        ]
    )

    assert [gpu for driver in discovery.GPU_DRIVERS for gpu in parse_report(report, driver)] == [
        GpuInfo("cuda", 0, "NVIDIA H100", "GPU-a", False, "sm_90"),
        GpuInfo("cuda", 1, "NVIDIA RTX 5090", "GPU-b", False, "sm_120"),
        GpuInfo("hip", 0, "AMD Instinct MI300X", "GPU-c", False, "gfx942"),
        GpuInfo("vulkan", 0, "Radeon", "GPU-f", False, None),
        GpuInfo("vulkan", 1, "Iris", "GPU-e", False, None),
        GpuInfo("vulkan", 2, "llvmpipe", "GPU-d", True, None),
    ]


def test_the_cpu_comes_first_and_every_driver_keeps_one_of_the_eight_places():
    ranked = rank_devices(gpus("vulkan", 8) + gpus("hip", 1) + gpus("cuda", 8), 8)

    assert [device.driver for device in ranked] == ["local-task", "local-sync", *["cuda"] * 4, "hip", "vulkan"]
    assert [device.gpu.index for device in ranked[2:]] == [0, 1, 2, 3, 0, 0]


def test_a_device_id_in_the_short_form_means_a_real_gpu_and_never_a_rasteriser():
    def taken(found, device_id):
        return next((device.driver for device in rank_devices(found, 8) if device.device_id == device_id), None)

    [rasteriser] = gpus("vulkan", 1, software=True)
    both = gpus("cuda", 1) + gpus("vulkan", 1) + [replace(rasteriser, index=1)]

    assert [taken([rasteriser], 0), taken([rasteriser], 1), taken(both, 0), taken(both, 1)] == [
        *("local-task", None, "cuda", None)
    ]


def test_every_device_has_the_identity_of_onnxruntime_ep_iree():
    ortkiln.register()

    devices = [device.device for device in ort.get_ep_devices() if device.ep_name == "IREE"]

    assert [device.device_id for device in devices] == list(range(len(devices)))
    for device in devices:
        assert (device.vendor, device.vendor_id) == ("IREE", 0x1EEE)
        assert device.metadata["iree.device_id"] == str(device.device_id)
        is_gpu = not device.metadata["iree.driver"].startswith("local")
        assert is_gpu == bool(device.metadata["iree.device_path"])


@needs_vulkan
def test_every_device_policy_runs_on_our_cpu_device(tmp_path):
    script = """
        from ortkiln.backends.gpu import hardware
        from ortkiln.provider.request import Request
        ortkiln.register()
        path = open_session()._model_path
        for policy in ort.OrtExecutionProviderDevicePolicy.__members__.values():
            options = ort.SessionOptions()
            options.set_provider_selection_policy(policy)
            with Request().attach(options) as report:
                assert_works(session := ort.InferenceSession(path, options, enable_fallback=False))
            assert (len(report.plan.partitions), len(hardware._gpus)) == (1, 0), policy
    """
    run_script(script, tmp_path)


@short_form
def test_the_list_of_available_providers_opens_a_session_quietly(tmp_path):
    script = """
        from ortkiln.provider.request import Request
        from ortkiln.provider.registration import has_mlx
        ortkiln.register()
        ortkiln.register("mlx" if has_mlx() else "iree")
        path, listed = open_session()._model_path, ort.get_available_providers()
        assert_works(session := ort.InferenceSession(path, providers=listed))
        assert session.get_providers() == listed
        with Request().attach(options := ort.SessionOptions()) as report:
            assert_works(ort.InferenceSession(path, options, ["ortkiln.memory", "IREE", "CPUExecutionProvider"]))
        assert len(report.plan.partitions) == 1
    """
    result = run_script(script, tmp_path)

    assert (result.stdout, result.stderr) == ("", "")


@needs_vulkan
@short_form
def test_the_short_form_takes_a_gpu_only_when_asked_and_never_a_rasteriser(tmp_path):
    script = """
        from dataclasses import replace
        from ortkiln.backends.gpu import discovery, hardware
        found = discovery.list_gpus("vulkan")[0]
        for software, options, on_gpu in [(1, {}, 0), (1, {"device_id": 0}, 0), (0, {}, 0), (0, {"device_id": 0}, 1)]:
            discovery._gpus = (replace(found, is_software=bool(software)),)
            ortkiln.register()
            assert_works(session := ort.InferenceSession(open_session()._model_path, providers=[("IREE", options)]))
            assert (session.get_providers()[0], len(hardware._gpus)) == ("IREE", on_gpu)
            ort.unregister_execution_provider_library("IREE")
    """
    run_script(script, tmp_path)


@pytest.mark.parametrize("driver", ["local-task", pytest.param("vulkan", marks=needs_vulkan)])
def test_a_device_id_that_the_driver_lacks_is_an_error(driver):
    with pytest.raises(Exception, match=r"device_id\W+(is )?99"):
        our_session(parse(SUPPORTED), driver=driver, device_id=99)


def test_registering_is_quiet_and_loads_no_driver(tmp_path, monkeypatch):
    monkeypatch.delenv("XDG_RUNTIME_DIR", raising=False)  # Mesa complains of that.
    monkeypatch.setenv("VK_LOADER_DEBUG", "all")
    script = """
        from pathlib import Path
        ortkiln.register()
        maps = Path("/proc/self/maps")
        assert not maps.exists() or "libvulkan" not in maps.read_text()
    """
    result = run_script(script, tmp_path)

    assert (result.stdout, result.stderr) == ("", "")


@short_form
def test_the_provider_takes_its_registration_name(tmp_path):
    script = """
        ort.register_execution_provider_library("Kiln", ortkiln.get_library_path())
        assert_works(session := open_session())
        assert session.get_providers()[0] == "Kiln"
        ort.InferenceSession(session._model_path, providers=[("Kiln", {"threds": "2"})])
    """
    assert "unknown option 'threds'" in run_script(script, tmp_path).stdout


@needs_mlx
@short_form
def test_mlx_is_a_provider_of_its_own_beside_iree(capsys):
    for name in ("mlx", " MLX ", "iree"):
        ortkiln.register(name)
    model, options = parse(SUPPORTED).SerializeToString(), ort.SessionOptions()
    options.add_session_config_entry("ep.iree.threads", "not for MLX")

    session = planned_session(model, options, ["MLXExecutionProvider", "CPUExecutionProvider"])
    ort.InferenceSession(model, providers=[("MLXExecutionProvider", {"precision": "half"})])

    [device] = [device for device in ort.get_ep_devices() if device.ep_name == "MLXExecutionProvider"]
    assert device.device.metadata["iree.driver"] == "mlx"
    assert session.get_providers()[0] == "MLXExecutionProvider"
    assert (session.plan.share, session.run(None, {"x": X})[0].tolist()) == (1, SUPPORTED_RESULT)
    assert "option 'precision' is 'half'" in capsys.readouterr().out


def test_registering_mlx_without_it_says_what_to_install(monkeypatch):
    monkeypatch.setattr(registration, "find_spec", lambda name: None)

    with pytest.raises(ortkiln.BackendUnavailable, match=r"pip install 'ortkiln\[mlx\]'"):
        ortkiln.register("mlx")


def test_devices_lists_what_is_usable_and_what_to_install(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    found = ortkiln.devices()
    outputs = []
    for flags in ([], ["--json"]):
        with pytest.raises(SystemExit, match="0"):
            main(["devices", *flags])
        outputs.append(capsys.readouterr().out)

    assert (found[0].backend, found[0].usable) == ("iree-cpu", True)
    assert {"iree-cuda", "iree-hip", "iree-vulkan", "iree-metal", "mlx"} < {device.backend for device in found}
    assert [device.name for device in found if device.backend == "iree-vulkan" and device.usable] == [
        gpu.name for gpu in list_gpus("vulkan")
    ]
    assert all("install" in device.problem for device in found if not device.name)
    assert all((device.name or device.problem) in outputs[0] for device in found)
    assert json.loads(outputs[1]) == [vars(device) for device in found]
