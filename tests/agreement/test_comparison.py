import numpy as np
import onnx
import pytest

from ortkiln.agreement.comparison import TOLERANCES, Tolerance, compare, model_tolerance

LOWEST = np.finfo(np.float32).min


def floats(*values):
    return np.array(values, np.float32)


@pytest.mark.parametrize(
    ("ours", "reference"),
    [
        (floats(np.nan, np.inf, 1), floats(np.nan, np.inf, 1)),
        (floats(100, 1e-3), floats(100, 0)),
        (floats(), floats()),
        (np.array(["a"], object), np.array(["a"], object)),
        (None, None),
    ],
)
def test_values_that_agree(ours, reference):
    assert compare("y", ours, reference, Tolerance()).problem is None


@pytest.mark.parametrize(
    ("ours", "reference", "problem"),
    [
        (floats(1, np.nan), floats(1, 2), "at [1] is nan, not 2.0"),
        (floats(1e38), floats(np.inf), "not inf"),
        (floats(-np.inf), floats(np.inf), "is -inf"),
        (floats(1.001, 1.001), floats(1, 1), "its error is 1.0e-03"),
        (floats(1.01, *[1] * 9999), floats(*[1] * 10000), "1 of 10000"),
        (floats(2e-8), floats(1e-8), "1 of 1"),
        (floats(LOWEST, 1), floats(LOWEST, 2), "at [1]"),
        (np.array([2**60 + 1]), np.array([2**60]), "1 of 1"),
        (np.array(3, np.uint8), np.array(4, np.uint8), "is 3, not 4"),
        (floats(1), np.ones(1), "type is float32"),
        (floats(1), floats(1, 1), "shape is [1]"),
        ([floats(1)], [], "1 items, not 0"),
        (None, floats(1), "NoneType"),
    ],
)
def test_values_that_differ(ours, reference, problem):
    assert problem in compare("y", ours, reference, Tolerance()).problem


def test_error_is_a_ratio_of_norms():
    assert compare("y", floats(3, 5), floats(3, 4), Tolerance()).error == pytest.approx(0.2)


@pytest.mark.parametrize(
    ("body", "narrowest"),
    [("h = Cast<to = 10>(x)  n = Neg(h)  y = Cast<to = 1>(n)", "float16"), ("y = Neg(x)", "float32")],
)
def test_tolerance_follows_the_narrowest_computation(body, narrowest):
    model = onnx.parser.parse_model(f'<opset_import: ["" : 21]> g (float[2] x) => (float[2] y) {{ {body} }}')

    assert model_tolerance(model).floats == TOLERANCES[narrowest]
