import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import assert_matches_reference, declines, normal, our_session, parse


def test_gemm_transposes_scales_and_broadcasts(rng):
    model = parse(
        """g (float[M, K] a, float[K, 5] b, float[M, 1] column) => (float[] p, float[] q, float[] r, float[] s) {
            p = Gemm<alpha = 0.5, beta = 2.0>(a, b, row)
            q = Gemm<transA = 1, transB = 1>(b, a)
            r = Gemm(a, b, column)
            s = Gemm<beta = 0.0>(a, b, poison)
        }""",
        row=normal(rng, 5),
        poison=np.float32(np.nan),
    )
    sizes = [(7, 19), (1, 1), (0, 3), (3, 0)]

    assert_matches_reference(
        model, *({"a": normal(rng, m, k), "b": normal(rng, k, 5), "column": normal(rng, m, 1)} for m, k in sizes)
    )


def test_fused_products_match_their_parts(rng):
    model = parse(
        """g (float[N, N, N] a, float[N, N, N] b, float[N] v, float[M, 6] x)
            => (float[] p, float[] q, float[] r, float[] s, float[] t, float[] u, float[] y, float[] z) {
            p = com.microsoft.FusedMatMul<alpha = 0.3, transA = 1>(a, b)
            q = com.microsoft.FusedMatMul<transBatchA = 1, transBatchB = 1, transB = 1>(a, b)
            r = com.microsoft.FusedMatMul<transA = 1, transB = 1>(v, b)
            s = com.microsoft.TransposeMatMul<transB = 1>(a, b)
            t = com.microsoft.FusedGemm<activation = "Relu">(x, w, c)
            u = com.microsoft.FusedGemm<activation = "LeakyRelu", activation_alpha = 0.2>(x, w, c)
            y = com.microsoft.FusedGemm<activation = "Tanh", alpha = 0.5>(x, w)
            z = com.microsoft.FusedGemm<activation = "HardSigmoid", activation_alpha = 0.3, activation_beta = 0.4>(x, w)
        }""",
        w=normal(rng, 6, 5),
        c=normal(rng, 5),
    )

    assert_matches_reference(
        model, a=normal(rng, 3, 3, 3), b=normal(rng, 3, 3, 3), v=normal(rng, 3), x=normal(rng, 4, 6)
    )


def test_fused_gemm_declines_an_unknown_activation():
    model = parse("""g (float[2, 2] x) => (float[] y) {
        y = com.microsoft.FusedGemm<activation = "ScaledTanh", activation_alpha = 1.0, activation_beta = 1.0>(x, x)
    }""")

    assert "'ScaledTanh' is not supported" in declines(model)["FusedGemm"]


def test_det_pivots_and_survives_singular_matrices(rng):
    model = parse("g (float[B, N, N] x) => (float[] y) { y = Det(x) }")
    permutations = np.stack([rng.permutation(np.eye(6)) for _ in range(8)])
    hard = [[[1e-20, 1], [1, 1]], [[0, 1], [0, 2]], [[1, 2], [2, 4]], [[1, 2], [np.nan, 4]]]
    inputs = [normal(rng, 3, 9, 9), normal(rng, 2, 1, 1), normal(rng, 0, 2, 2), permutations, hard]

    assert_matches_reference(model, *({"x": np.array(x, np.float32)} for x in inputs))


def test_einsum_covers_diagonals_ellipses_and_implicit_results(rng):
    model = parse(
        """g (float[N, N] m, float[B, N, N] t, float[N] v, int64[N, N] whole, float[1, N] row, float one)
            => (float[] a, float[] b, float[] c, float[] d, float[] e, float[] f, int64[] h, float[] i, float[] j,
                float[] k, float[] l) {
            a = Einsum<equation = "ii">(m)
            b = Einsum<equation = "...ii->...i">(t)
            c = Einsum<equation = "...ij,...jk">(t, t)
            d = Einsum<equation = "i,j">(v, v)
            e = Einsum<equation = "i,k,bij,jk->b">(v, v, t, m)
            f = Einsum<equation = "ba">(m)
            h = Einsum<equation = "ij,kj->ki">(whole, whole)
            i = Einsum<equation = "ij,ij->i">(row, m)
            j = Einsum<equation = ",i->i">(one, v)
            k = Einsum<equation = "aB->Ba">(m)
            l = Einsum<equation = "xyj,ij->yix">(w, m)
        }""",
        w=normal(rng, 2, 3, 1),
    )

    def feed(b, n):
        floats = {"m": (n, n), "t": (b, n, n), "v": (n,), "row": (1, n), "one": ()}
        return {name: normal(rng, *shape) for name, shape in floats.items()} | {"whole": rng.integers(-9, 9, (n, n))}

    assert_matches_reference(model, feed(2, 5), feed(1, 1), feed(0, 3))


def test_einsum_reports_sizes_that_disagree(rng):
    session = our_session(
        parse('g (float[A, B] a, float[C, D] b) => (float[] y) { [product] y = Einsum<equation = "ij,jk">(a, b) }')
    )

    with pytest.raises(Exception, match="product"):
        session.run(None, {"a": normal(rng, 2, 3), "b": normal(rng, 4, 2)})
    assert session.run(None, {"a": normal(rng, 2, 3), "b": normal(rng, 3, 4)})[0].shape == (2, 4)


@given(st.data())
def test_any_einsum_matches(data):
    rng = np.random.default_rng(0)
    sizes = {label: data.draw(st.integers(1, 4)) for label in "abcde"}
    terms = data.draw(st.lists(st.text("abcde", min_size=1, max_size=3), min_size=1, max_size=3))
    labels = data.draw(st.permutations(sorted(set("".join(terms)))))
    equation = ",".join(terms) + "->" + "".join(labels[: data.draw(st.integers(0, len(labels)))])
    feed = {f"x{at}": normal(rng, *(sizes[label] for label in term)) for at, term in enumerate(terms)}
    inputs = ", ".join(f"float[{', '.join(term)}] {name}" for name, term in zip(feed, terms, strict=True))
    model = parse(f'g ({inputs}) => (float[] y) {{ y = Einsum<equation = "{equation}">({", ".join(feed)}) }}')

    assert_matches_reference(model, feed)
