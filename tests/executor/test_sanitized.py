"""The executor alone, in C programs that are built for the sanitizers."""

import shutil
import subprocess
import sys
from unittest import mock

import pytest

from compiled_models import compile_to_bytes
from executor_harness import FUZZ_TARGETS, HARNESSES, MEMORY_SANITIZERS, RUNNING, build, write_seeds
from helpers import parse
from ortkiln.backends.cpu import module
from processes import run

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("gcc"), reason="it needs Linux and gcc")

MUTATIONS = 3000  # of each seed


def run_sanitized(*command):
    """The sanitizers need addresses that some kernels' randomization takes. A container may forbid turning that off."""
    prefix = ["setarch", "--addr-no-randomize"]
    is_allowed = not subprocess.run([*prefix, "true"], capture_output=True).returncode
    return run(*(prefix if is_allowed else []), *command).stdout


@pytest.fixture(autouse=True)
def _compiles(request):
    if request.config.getoption("--interpret"):
        pytest.skip("nothing is compiled")


def test_each_workgroup_runs_once_and_after_its_barrier_on_any_host(tmp_path):
    run_sanitized(build(tmp_path / "scheduling", "-fsanitize=thread", HARNESSES / "scheduling.c", *RUNNING))


def test_truncated_and_mutated_files_are_refused_or_do_no_harm(tmp_path):
    write_seeds(tmp_path)
    accepted = {}
    for target, sources in FUZZ_TARGETS.items():
        program = build(tmp_path / f"mutate_{target}", *MEMORY_SANITIZERS, HARNESSES / "mutate.c", *sources)
        seeds = sorted((tmp_path / target).iterdir())
        accepted[target], mutations = map(int, run_sanitized(program, MUTATIONS, *seeds).split())

        assert 0 < mutations < MUTATIONS * len(seeds)
    assert accepted["steps"] == 0  # An ELF file ends in tables that no loader reads.


@pytest.mark.parametrize(("target", "page_bytes"), [("aarch64", 2**16), ("riscv64", 2**12)])
def test_libraries_for_other_processors_load_with_their_largest_pages(target, page_bytes, tmp_path):
    with mock.patch.object(module, "encode_program", wraps=module.encode_program) as encode:
        compile_to_bytes(parse("g (float16[N] x) => (float16[N] y) { y = Cos(x) }"), target_cpu=target, cache=0)
    [library] = encode.call_args.args[2]
    (tmp_path / "library").write_bytes(library)
    sources = [HARNESSES / name for name in ("mutate.c", "fuzz_elf.c", "foreign_elf.c")]

    run(build(tmp_path / "load", f"-D{target}", f"-DPAGE_BYTES={page_bytes}", *sources), 0, tmp_path / "library")
