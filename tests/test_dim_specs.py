import re

import hypothesis
import pytest
from hypothesis import strategies as st

from ortkiln import OptionError
from ortkiln.dim_specs import MAX_VARIANTS, SizeRange, format_dim_specs, parse_dim_specs

many = hypothesis.settings(max_examples=200)
names = st.text(st.characters(exclude_characters="(),;\ufeff"), min_size=1, max_size=8).map(str.strip).filter(bool)
spaces = st.text(" \t\r\n", max_size=2)


@st.composite
def ranges(draw):
    low = draw(st.integers(1, 2**63 - 1))
    high = draw(st.integers(low, 2**63 - 1))
    return SizeRange(low, high, draw(st.integers(1, high)))


specs = st.lists(st.dictionaries(names, ranges(), min_size=1, max_size=3), max_size=3).map(tuple)


@pytest.mark.parametrize(
    "text",
    [
        "batch(1,1), seq(64,64); past + seq(1,131072,16)",
        "\ufeff batch ( 1 , 1 ) ,\r\n seq(64,64,) , ;; past + seq(+1,131072,16);\r\n",
    ],
)
def test_variants_are_read_as_people_type_them(text):
    assert parse_dim_specs(text) == ({"batch": (1, 1, 1), "seq": (64, 64, 1)}, {"past + seq": (1, 131072, 16)})


@pytest.mark.parametrize(
    ("text", "position", "problem"),
    [
        ("seq", 4, "expected '('"),
        ("(1,2)", 1, "expected the name of a dimension"),
        ("seq(1)", 6, "expected ','"),
        ("seq(1,2", 8, "expected ')'"),
        ("seq(1, x)", 8, "expected a whole number for max"),
        ("seq(0,2)", 5, "min is 0; it must be at least 1"),
        ("seq(3,2)", 7, "max is 2; it must be at least 3"),
        ("seq(1,2,3)", 9, "div is 3; it must be at most 2"),
        ("seq(1,2,0)", 9, "div is 0; it must be at least 1"),
        ("a(1,1), a(2,2)", 9, "'a' is repeated within a variant"),
        ("a(1,1) b(2,2)", 8, "expected ',' or ';'"),
        ("a(1,1);" * 100_000, 7 * MAX_VARIANTS + 1, f"there are more than {MAX_VARIANTS} variants"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_error_shows_its_position(text, position, problem):
    with pytest.raises(OptionError, match=re.escape(f"at position {position}: {problem}")):
        parse_dim_specs(text)


@many
@hypothesis.given(specs, spaces)
def test_what_is_written_is_read_back_with_any_spacing(variants, space):
    text = re.sub(r"[(),;]", lambda mark: space + mark[0] + space, format_dim_specs(variants))

    assert parse_dim_specs(text) == variants


@many
@hypothesis.given(st.lists(st.sampled_from([*"(),; a-01٣", "a(1,", "8)", "b(2,4,2)", "9" * 40, "\0"])).map("".join))
def test_any_text_is_read_or_refused_at_a_position_in_it(text):
    try:
        variants = parse_dim_specs(text)
    except OptionError as error:
        assert 1 <= int(re.search(r"at position (\d+)", str(error))[1]) <= len(text) + 1
    else:
        assert parse_dim_specs(format_dim_specs(variants)) == variants


@many
@hypothesis.given(st.integers(1, 20), st.integers(0, 20), st.integers(1, 20))
def test_a_range_is_empty_if_it_admits_nothing(low, more, step):
    sizes = SizeRange(low, low + more, step)

    assert sizes.is_empty == (not any(map(sizes.admits, range(50))))
