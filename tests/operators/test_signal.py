import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import assert_matches_reference, declines, normal, our_session
from spatial_models import call, side_by_side

# The CPU provider's float32 transforms of lengths that are no power of two lose this much.
LOOSE = (1e-3, 1e-3)


def assert_is_spectrum(actual, signal):
    """The CPU provider is too inexact to judge long transforms. Rounding grows with the size of the sums."""
    expected = np.fft.fft(signal @ np.array([1, 1j])[: signal.shape[-1]])
    np.testing.assert_allclose(actual @ np.array([1, 1j]), expected, 0, 1e-5 * np.sqrt(signal.shape[-2]))


def test_dft_crops_pads_and_inverts(rng):
    calls = [
        call("DFT", "real", onesided=1),
        call("DFT", "real, long", axis=2),
        call("DFT", "pairs, short", inverse=1),
        call("DFT", "pairs", inverse=1, onesided=1),
        call("DFT", "pairs, long", inverse=1, onesided=1),
    ]
    model = side_by_side(
        "float[N, 10, 3, 1] real, float[N, 5, 2] pairs", calls, 17, long=np.array(9), short=np.array(4)
    )

    feeds = [{"real": normal(rng, n, 10, 3, 1), "pairs": normal(rng, n, 5, 2)} for n in (1, 3)]
    assert_matches_reference(model, *feeds, tolerance=LOOSE)


def test_long_static_transforms_are_factored(rng):
    feed = {"even": normal(rng, 2, 48000, 1), "prime": normal(rng, 1, 1031, 2)}
    session = our_session(side_by_side("float[N, 48000, 1] even, float[1, 1031, 2] prime", ["DFT(even)", "DFT(prime)"]))

    for actual, signal in zip(session.run(None, feed), feed.values(), strict=True):
        assert_is_spectrum(actual, signal)


def test_one_program_transforms_any_length(rng):
    session = our_session(side_by_side("float[N, L, 2] x", ["DFT(x)"]))

    with pytest.raises(Exception, match=r"DFT node .* length 0"):
        session.run(None, {"x": normal(rng, 1, 0, 2)})
    for length in (1, 2, 64, 65, 1000, 50021):
        signal = normal(rng, 2, length, 2)
        assert_is_spectrum(session.run(None, {"x": signal})[0], signal)


def test_dft_declines_a_run_time_axis():
    assert "axis is computed at run time" in declines(side_by_side("float[2, 4, 1] x, int64 k", ["DFT(x, , k)"]))["DFT"]


def test_windows_take_their_size_at_run_time():
    names = ("Hann", "Hamming", "Blackman")
    calls = [call(f"{name}Window", "size", periodic=periodic) for name in names for periodic in (0, 1)]

    assert_matches_reference(side_by_side("int64 size", calls), *({"size": np.array(n)} for n in (0, 1, 2, 37)))


@settings(max_examples=settings.default.max_examples // 2)
@given(st.integers(1, 40), st.integers(1, 9), st.integers(0, 1))
def test_stft_matches_for_any_framing(length, step, onesided):
    rng = np.random.default_rng(0)
    calls = [call("STFT", inputs, onesided=onesided) for inputs in ("x, step, window", "x, step, , length")]
    constants = {"step": np.array(step), "length": np.array(length), "window": normal(rng, length)}
    model = side_by_side("float[N, L, 1] x", calls, **constants)

    assert_matches_reference(model, {"x": normal(rng, 2, 61, 1)}, {"x": normal(rng, 1, length, 1)}, tolerance=LOOSE)
