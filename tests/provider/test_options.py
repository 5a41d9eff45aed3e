import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from ortkiln import OptionError
from ortkiln.cores import usable_cores
from ortkiln.declarations import Affects, declared, spell_options
from ortkiln.options import Options, parse_options
from provider.support import SUPPORTED, create, needs_ort

raises_at_creation = needs_ort(32, "InferenceSession prints a provider's error and falls back to the CPU")


def test_values_are_read_as_people_type_them():
    options = parse_options({" Threads": " 4 ", "cache_dir": "~/kiln", "target_cpu": "HOST", "compile_timeout": 1.5})

    assert (options.threads, options.target_cpu, options.compile_timeout) == (4, "host", 1.5)
    assert options.cache_dir == Path.home() / "kiln"


@pytest.fixture
def clean(tmp_path):
    """A value other than the default for every option."""
    (library := tmp_path / "Compiler.so").touch()
    return {
        **dict.fromkeys(["winograd", "enable_inplace_outputs", "cache", "load_compiled", "background_compile"], "0"),
        **dict.fromkeys(["save_intermediates", "enable_ep_context_cache", "threads", "device_id"], "1"),
        "progress": "0",
        **dict.fromkeys(["extern_kernel_path", "cache_dir"], str(tmp_path)),
        "precision": "bf16",
        "target_cpu": "aarch64",
        "target_arch": "sm_90",
        "dim_specs": "N(1,8,2)",
        "opt_level": "O2",
        "compile_timeout": "1.5",
        "compiler_lib_path": str(library),
        "cache_limit": "2048",
    }


def test_every_option_is_spelled_as_it_is_read(clean):
    assert clean.keys() == declared(Options).keys()
    assert spell_options(parse_options(clean)) == clean


@pytest.mark.parametrize("form", [" {}\t", "{}\r\n", "\ufeff{}", '"{}"', "' {} '\r", "\u201c{}\u201d", "{}\u00a0"])
def test_what_a_file_or_a_shell_leaves_around_an_option_is_ignored(clean, monkeypatch, form):
    typed = {form.format(name.upper().replace("_", "-")): form.format(value) for name, value in clean.items()}
    expected = parse_options(clean)
    assert parse_options(typed) == expected

    for name, entry in declared(Options).items():
        for variable in entry.variables[:1]:
            monkeypatch.setenv(variable, form.format(clean.pop(name)))
    assert parse_options(clean) == expected


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("winograd", ["0", False, np.False_, 0, 0.0, "No", "OFF"]),
        ("load_compiled", ["1", True, "Yes"]),
        ("threads", ["4", 4, 4.0, np.int64(4), b"4"]),
        ("cache_limit", ["2G", 2**31, 2.0**31, "2 GiB"]),
        ("cache_dir", ["kiln", Path("kiln"), b"kiln", Path("kiln").absolute()]),
        ("opt_level", ["O2", 2, "-o2"]),
    ],
)
def test_a_python_value_equals_its_text(name, values):
    first, *others = (parse_options({name: value}) for value in values)

    assert first != parse_options({})
    assert others == [first] * len(others)


def test_a_compiled_model_keeps_the_options_of_its_format_and_all_that_change_answers():
    options = parse_options({})

    assert options.kept == {
        "precision": "exact",
        "winograd": "1",
        "dim_specs": "",
        "opt_level": "O0",
        "enable_inplace_outputs": "1",
    }
    assert spell_options(options, Affects.ANSWERS).keys() <= options.kept.keys()


def test_the_reference_page_agrees_with_the_declarations():
    script = Path(__file__).parents[2] / "scripts" / "generate_option_docs.py"

    run = subprocess.run([sys.executable, script, "--check"], capture_output=True, text=True, check=False)

    assert run.returncode == 0, run.stderr


@pytest.mark.parametrize("threads", ["0", None])
def test_threads_can_be_left_to_the_default(threads):
    assert parse_options({"threads": threads}) == parse_options({})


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
