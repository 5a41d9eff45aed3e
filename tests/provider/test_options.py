from pathlib import Path

import pytest

from ortkiln import OptionError
from ortkiln.options import parse_options
from ortkiln.provider.cores import usable_cores
from provider.support import SUPPORTED, create, needs_ort

raises_at_creation = needs_ort(32, "InferenceSession prints a provider's error and falls back to the CPU")


def test_values_are_read_as_people_type_them():
    options = parse_options({" Threads": " 4 ", "cache_dir": "~/kiln", "target_cpu": "HOST", "compile_timeout": 1.5})

    assert (options.threads, options.target_cpu, options.compile_timeout) == (4, "host", 1.5)
    assert options.cache_dir == Path.home() / "kiln"


@pytest.mark.parametrize("threads", ["0", None])
def test_threads_can_be_left_to_the_default(threads):
    assert parse_options({"threads": threads}).threads is None


def test_the_cache_option_overrides_the_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("ORTKILN_CACHE_DIR", str(tmp_path / "environment"))

    assert parse_options({}).cache_dir == tmp_path / "environment"
    assert parse_options({"cache_dir": tmp_path / "option"}).cache_dir == tmp_path / "option"


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("num_threads", "2", "unknown option 'num_threads'; did you mean 'threads'"),
        ("zzz", "2", "the options are threads, precision"),
        *(("threads", value, "from 1 to 256") for value in ("-1", "257", "two", "1.5", "")),
        *(("compile_timeout", value, "number of seconds") for value in ("0", "nan", "inf", "soon")),
        *(("cache_dir", value, "must name a folder") for value in ("", __file__)),
        ("target_cpu", "abacus", "abacus"),
    ],
)
def test_a_bad_option_says_what_is_allowed(name, value, message):
    with pytest.raises(OptionError, match=message):
        parse_options({name: value})


@raises_at_creation
@pytest.mark.parametrize("arguments", [{"thread": "2"}, {"entries": {"ep.iree.thread": "2"}}])
def test_session_creation_raises_an_option_error(arguments):
    with pytest.raises(Exception, match="did you mean 'threads'"):
        create(SUPPORTED, fallback=True, **arguments)


@pytest.mark.parametrize(
    ("arguments", "threads"),
    [
        ({}, usable_cores()),
        ({"entries": {"session.intra_op_num_threads": "5"}}, 5),
        ({"entries": {"session.intra_op_num_threads": "5"}, "threads": "3"}, 3),
        ({"entries": {"ep.iree.threads": "7"}}, 7),
    ],
)
def test_threads_come_from_the_option_then_the_session_then_the_machine(offers, arguments, threads):
    create(SUPPORTED, fallback=True, **arguments)

    assert offers[0].settings.threads == threads
