import onnxruntime as ort
import pytest

import ortkiln
from helpers import planned_session
from provider.support import SUPPORTED, SUPPORTED_RESULT, X, create, needs_ort, parse, run_script

short_form = needs_ort(25, "`providers=` finds no plugins")


def test_devices_name_their_driver_and_vendor():
    ortkiln.register()

    devices = [device.device for device in ort.get_ep_devices() if device.ep_name == ortkiln.get_ep_name()]

    assert [device.metadata["iree.driver"] for device in devices[:2]] == ["local-task", "local-sync"]
    assert {(device.vendor, device.vendor_id) for device in devices} == {("IREE", 0x1EEE)}
    assert ortkiln.get_ep_names() == ["IREE"]


@pytest.mark.parametrize("driver", ["local-task", "local-sync"])
def test_each_device_runs_a_model(driver):
    assert create(SUPPORTED, driver=driver).run(None, {"x": X})[0].tolist() == SUPPORTED_RESULT


@short_form
def test_short_form_runs_a_model():
    ortkiln.register()

    session = planned_session(parse(SUPPORTED), ort.SessionOptions(), ["IREE", "CPUExecutionProvider"])

    assert session.run(None, {"x": X})[0].tolist() == SUPPORTED_RESULT
    assert [partition.op_types for partition in session.plan.partitions] == [("Relu", "Add")]


@short_form
def test_short_form_picks_local_task_and_passes_options(offers):
    ort.InferenceSession(parse(SUPPORTED).SerializeToString(), providers=[("IREE", {"threads": 3})])

    assert [(offer.settings.driver, offer.settings.threads) for offer in offers] == [("local-task", 3)]


def test_other_sessions_are_left_alone(offers):
    session = ort.InferenceSession(parse(SUPPORTED).SerializeToString())

    assert "IREE" not in session.get_providers()
    assert offers == []


def test_register_is_safe_after_manual_registration_and_after_unregistering(tmp_path):
    script = """
        ort.register_execution_provider_library(ortkiln.get_ep_name(), ortkiln.get_library_path())
        ortkiln.register()
        assert_works(open_session())
        ort.unregister_execution_provider_library(ortkiln.get_ep_name())
        ortkiln.register()
        ortkiln.register()
        assert_works(open_session())
    """
    run_script(script, tmp_path)


def test_an_unknown_provider_is_refused():
    with pytest.raises(ortkiln.BackendUnavailable, match="unknown provider 'tvm'"):
        ortkiln.register("tvm")


def test_a_warm_start_imports_nothing_heavy(tmp_path):
    create(SUPPORTED)
    script = """
        ortkiln.register()
        assert_works(open_session())
        heavy = {"onnx", "onnx_ir", "ml_dtypes", "iree.compiler", "cffi", "pycparser", "rich", "typer"} & {*sys.modules}
        assert not heavy, heavy
    """
    run_script(script, tmp_path)
