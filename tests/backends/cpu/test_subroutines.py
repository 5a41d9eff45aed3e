"""Code that differs only in its numbers is compiled once."""

import pytest

from helpers import assert_matches_reference, normal, parse
from ortkiln.backends.cpu import library, module
from ortkiln.backends.cpu.subroutines import BEGIN, END, Listing, share_code


@pytest.fixture
def texts(monkeypatch):
    """What the compiler is given."""
    seen, compile_libraries = [], module.compile_libraries
    monkeypatch.setattr(
        module, "compile_libraries", lambda text, *rest: seen.append(text) or compile_libraries(text, *rest)
    )
    return seen


def layers(rng, depths):
    """Products of these depths, each with numbers of its own in the epilogue."""
    numbers = range(len(depths))
    inputs = ", ".join(f"float[N, {depth}] x{at}" for at, depth in enumerate(depths))
    body = " ".join(f"p{at} = MatMul(x{at}, w{at})  y{at} = LeakyRelu<alpha=0.{at + 1}>(p{at})" for at in numbers)
    weights = {f"w{at}": normal(rng, depth, 64) for at, depth in enumerate(depths)}
    model = parse(f"g ({inputs}) => ({', '.join(f'float[N, 64] y{at}' for at in numbers)}) {{ {body} }}", **weights)
    return model, {f"x{at}": normal(rng, 21, depth) for at, depth in enumerate(depths)}


def test_more_layers_of_other_depths_add_no_microkernel(rng, texts):
    for depths in ([10], [10, 14, 22, 26]):
        model, feeds = layers(rng, depths)
        assert_matches_reference(model, options={"cache": 0}, **feeds)

    one, four = (text.count("llvm.intr.prefetch") for text in texts)
    assert one <= four < 2 * one


def test_each_executable_has_the_subroutines_that_it_calls(rng, texts, monkeypatch):
    monkeypatch.setattr(library, "usable_cores", lambda: 3)
    monkeypatch.setattr(library, "_LINES_PER_EXECUTABLE", 1)
    monkeypatch.setattr(library, "_AVERSION_TO_COPIES", 0)
    model, feeds = layers(rng, [10, 14, 22])

    assert_matches_reference(model, options={"cache": 0}, **feeds)

    assert texts[0].count("llvm.func @shared.0(") == 3


def listing(number, operation, *, in_loop):
    loop = ["scf.for %v2 = %size to %size step %size : i64 {"] if in_loop else []
    body = [f"%v{at} = arith.{operation} {'%v2' if in_loop else '%size'}, %v1 : i64" for at in range(3, 50)]
    lines = [f"{BEGIN}0", f"%v1 = arith.constant {number} : i64", *loop, *body, *["scf.yield }"] * in_loop, END]
    return Listing(lines, {"%size": "i64"})


@pytest.mark.parametrize(
    ("operation", "in_loop", "is_shared"),
    [("muli", False, True), ("addi", False, True), ("divui", False, False), ("addi", True, False)],
)
def test_divisors_and_the_displacements_of_inner_loops_stay_constants(operation, in_loop, is_shared):
    assert len(share_code([listing(number, operation, in_loop=in_loop) for number in (3, 5)])) == is_shared
    assert len(share_code([listing(3, operation, in_loop=in_loop) for _ in range(2)])) == 1
