"""The passes over step lists, without a compiler."""

from hypothesis import given, settings
from hypothesis import strategies as st

from ortkiln.graph import dims
from ortkiln.steps.barriers import place_barriers
from ortkiln.steps.records import Barrier, Branch, Buffer, Copy, Dispatch, Loop, Memory, Output, Read, Reserve, walk
from ortkiln.steps.slots import assign_slots

X = Buffer(Memory.INPUT, 0)
A, B, C, D = (Buffer(Memory.SLOT, number) for number in range(10, 14))
INDEX, COUNT = dims.symbol("index"), dims.symbol("count")


def kernel(name, reads, *writes):
    return Dispatch(name, (1, 1, 1), (), [*reads, *writes], writes)


def compute(name, reads, *writes, length=1024):
    return [*(Reserve(slot, length) for slot in writes), kernel(name, reads, *writes)]


def loop(body, swaps=()):
    return Loop(3, 1, 1, INDEX, COUNT, (body,), swaps=swaps)


def slots_written(steps):
    return {step.kernel: [slot.number for slot in step.writes] for step in walk(steps) if isinstance(step, Dispatch)}


def outline(steps):
    """The kernels' names, with a bar for each barrier."""
    names = {Barrier: "|", Read: "read", Copy: "copy", Loop: "loop", Branch: "if"}
    return " ".join(step.kernel if isinstance(step, Dispatch) else names[type(step)] for step in walk(steps))


def test_a_chain_alternates_between_two_slots():
    steps, count = assign_slots([*compute("a", [X], A), *compute("b", [A], B), *compute("c", [B], C)])

    assert (slots_written(steps), count) == ({"a": [0], "b": [1], "c": [0]}, 2)


def test_an_output_keeps_its_slot_to_the_end():
    steps, _ = assign_slots([*compute("a", [X], A), *compute("b", [X], B), Output(0, A, (256,), 1024)])

    assert slots_written(steps) == {"a": [0], "b": [1]}


def test_a_tiny_tensor_does_not_take_a_huge_slot():
    steps, _ = assign_slots([*compute("a", [X], A, length=2**20), *compute("b", [X], B, length=8)])

    assert slots_written(steps) == {"a": [0], "b": [1]}


def test_what_a_loop_reads_lives_through_all_its_iterations():
    body = [*compute("b", [A], B), *compute("c", [B], C), *compute("d", [C], D)]

    steps, _ = assign_slots([*compute("a", [X], A), loop(body)])

    assert slots_written(steps) == {"a": [0], "b": [1], "c": [2], "d": [1]}


def test_a_loop_swaps_slots_that_nothing_else_takes():
    body = [*compute("next", [A], B), *compute("later", [X], C)]

    steps, _ = assign_slots([*compute("first", [X], A), loop(body, [(A, B)])])

    assert slots_written(steps) == {"first": [0], "next": [1], "later": [2]}
    assert [[slot.number for slot in pair] for pair in steps[-1].swaps] == [[0, 1]]


def test_both_branches_fill_the_same_slot_and_share_their_own():
    bodies = [*compute("a", [X], A), *compute("b", [A], C)], [*compute("c", [X], B), *compute("d", [B], C)]

    steps, _ = assign_slots([Branch(1, bodies), Output(0, C, (256,), 1024)])

    assert slots_written(steps) == {"a": [1], "b": [0], "c": [1], "d": [0]}


def test_only_dependent_kernels_are_kept_apart():
    steps = [kernel("a", [X], A), kernel("b", [X], B), kernel("c", [A, B], C), kernel("d", [X], D)]

    assert outline(place_barriers(steps)) == "a b | c d |"


def test_a_slot_is_not_overwritten_while_it_is_read():
    assert outline(place_barriers([kernel("a", [A], B), kernel("b", [X], A)])) == "a | b |"


def test_each_result_of_a_kernel_orders_its_readers():
    assert outline(place_barriers([kernel("a", [X], A, B), Copy(B, C, 8)])) == "a | copy |"


def test_a_read_waits_by_itself():
    assert outline(place_barriers([kernel("a", [X], A), Read(A, [COUNT]), kernel("b", [A], B)])) == "a read b |"


def test_nothing_is_under_way_around_a_body():
    steps = [kernel("a", [X], A), loop([kernel("b", [X], B)]), kernel("c", [B], C)]

    assert outline(place_barriers(steps)) == "a | loop b | c |"


@settings(max_examples=200)
@given(st.lists(st.tuples(st.lists(st.integers(0, 99), max_size=3), st.sampled_from([8, 1024, 2**20])), max_size=25))
def test_every_kernel_reads_what_it_should_in_any_order_between_barriers(kernels):
    steps, wanted = [], {}
    for number, (picks, length) in enumerate(kernels):
        sources = wanted[str(number)] = [str(pick % number) for pick in picks if number]
        reads = [Buffer(Memory.SLOT, int(source)) for source in sources]
        steps += compute(str(number), reads, Buffer(Memory.SLOT, number), length=length)

    contents, under_way = {}, []
    for step in place_barriers(assign_slots(steps)[0]):
        if isinstance(step, Dispatch):
            assert [contents[slot] for slot in step.buffers[:-1]] == wanted[step.kernel]
            assert not any(
                set(step.buffers) & {*other.writes} or {*step.writes} & {*other.buffers} for other in under_way
            )
            contents[step.writes[0]] = step.kernel
            under_way.append(step)
        elif isinstance(step, Barrier):
            under_way = []
