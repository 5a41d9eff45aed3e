import pytest

from ortkiln.cli.assignments import join_assignments


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("--target-cpu x86-64-v3, x86-64-v4, aarch64 m.onnx", "--target-cpu x86-64-v3,x86-64-v4,aarch64 m.onnx"),
        ("--input scales=0.5, -1, 2 --json", "--input scales=0.5,-1,2 --json"),
        ("--option target_cpu=fleet, aarch64", "--option target_cpu=fleet,aarch64"),
        ("--target-arch sm_80, -o out.onnx", None),
        ("--target-cpu fleet, m.onnx", None),
    ],
)
def test_a_list_may_have_spaces_after_its_commas(typed, meant, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.onnx").touch()

    assert join_assignments(typed.split()) == (meant or typed).split()
