"""Makes ordinary tests run on Arm: `our_session` and `cpu_session` become sessions in an emulated process."""

import itertools
import re
from unittest import mock

import pytest

import helpers
from arm.sessions import (
    PROCESSORS,
    compile_for,
    has_compiled_form,
    load_on,
    ordinary_session,
    reference_session,
    stop_machines,
)
from ortkiln import targets
from ortkiln.backends.cpu import module, packer

PLAIN, DOT, I8MM, BF16 = PROCESSORS
# For each file, patterns of its tests' names and their targets. The first that fits counts.
# Kernels of floats are the same on all.
SUITES = {
    "tests/arm/checks.py": {"": [PLAIN]},
    "tests/backends/cpu/test_kernels.py": {"other_architectures": [], "": [PLAIN]},
    "tests/backends/cpu/test_attention_blocks.py": {"": [PLAIN]},
    "tests/backends/cpu/test_decoding.py": {"few_queries": [PLAIN]},
    "tests/backends/cpu/test_convolution_kernels.py": {"": [PLAIN]},
    "tests/backends/cpu/test_chains.py": {"": [PLAIN]},
    "tests/backends/cpu/test_winograd.py": {"partial_tiles|joined_channels|own_window": [PLAIN]},
    "tests/backends/cpu/test_recurrent_kernel.py": {"workers": [PLAIN]},
    "tests/backends/cpu/test_subnormals.py": {"only_the_session": [], "": [PLAIN]},
    "tests/backends/cpu/test_everyday_data.py": {"products": [PLAIN, DOT, I8MM], "": [PLAIN]},
    "tests/backends/cpu/test_byte_kernels.py": {"depthwise.*host|qdq": [PLAIN, DOT, I8MM], "dynamic": [PLAIN]},
    "tests/backends/cpu/test_block_quantized.py": {"exact.*aarch64|rounding_costs|left": [DOT, I8MM], "gated": [PLAIN]},
    "tests/backends/cpu/test_narrow_products.py": {
        "extreme.*dot|dequantized|input_image": [PLAIN, DOT, I8MM],
        "bf16_(rounds|attention)": [BF16],
    },
    "tests/operators/test_casts.py": {"": [PLAIN]},
    "tests/operators/test_elementwise.py": {"": [PLAIN]},
    "tests/operators/test_reductions.py": {"": [PLAIN]},
    "tests/operators/test_quantized_conversion.py": {"": [PLAIN]},
    "tests/operators/test_pooling.py": {"nan": [PLAIN]},
    "tests/operators/test_recurrent.py": {"quantized_layers_round.*(host|dot)": [PLAIN, DOT, I8MM]},
    "tests/operators/test_sampling.py": {"": [PLAIN]},
    "tests/operators/test_half_precision.py": {"": [PLAIN]},
}
# Tests that cannot hold there. docs/reference/accuracy.md lists the differences.
EXPECTED_FAILURES = {
    "do_not_fit_an_integer.*double": "the CPU provider's int32 of such a float64 depends on its position",
    "does_not_fit_uint32": "it expects the conversion of x86",
    "round_twice": "the CPU provider rounds an int64 twice on its way to float32",
    "clip_treats_nan": "the CPU provider's Clip gives NaN for a bound that is NaN",
    "4_bit_weights.*(dot|i8mm)-4": "the CPU provider rounds the activations in another way",
    "give_subnormal_weights": "the CPU provider's Softmax gives 0 for subnormal results",
    "residual_sum_rounds": "the CPU provider's QLinearAdd rounds other ties up",
}
_target = PLAIN


def _has(feature):
    return feature == "aarch64" or feature in next(each.needs for each in targets.TARGETS if each.name == _target)


def _our_session(model, *, driver="local-task", timeline=None, target_cpu=None, optimize=False, **options):
    if driver != "local-task" or timeline is not None:
        pytest.skip("a compiled model has one driver, and no profile")
    if not has_compiled_form(model):
        return ordinary_session(_target, model, optimize=optimize, **options)
    compiled, plan = compile_for([_target], model, optimize=optimize, **options)
    return load_on(_target, compiled, plan, **options)


def _kernels_of(model, *feeds, **options):
    helpers.assert_matches_reference(model, *feeds, options=options)
    pytest.skip("the answers are right, but a compiled model has no profile that would list its kernels")


def pytest_configure(config):
    targets._host_has = _has
    # Tests that watch `prepare` expect only their own program, and not a compiled model's packer too.
    packer.compile_packer = mock.patch.object(module, "prepare", module.prepare)(packer.compile_packer)
    helpers.our_session, helpers.kernels_of = _our_session, _kernels_of
    helpers.cpu_session = lambda model, **options: reference_session(_target, model, **options)
    helpers.emulate = lambda monkeypatch, name: None
    import judgement  # only now, as it takes those names

    class Judge(judgement.Judge):
        def __init__(self, model, **options):
            super().__init__(model, **options)
            self.session = helpers.cpu_session(self.model)

    judgement.Judge = Judge
    if config.args_source is not pytest.Config.ArgsSource.ARGS:
        config.args = list(SUITES)


def pytest_unconfigure():
    stop_machines()


def pytest_generate_tests(metafunc):
    metafunc.parametrize("arm_target", PROCESSORS, indirect=True, ids=lambda name: f"on_{name}")


def pytest_collection_modifyitems(items):
    def is_wanted(item):
        path, name = item.nodeid.split("::")
        name = name.replace(f"on_{(target := item.callspec.params['arm_target'])}", "")
        patterns = SUITES.get(path, {"": [PLAIN]})
        return "mlx" not in name and target in next((patterns[p] for p in patterns if re.search(p, name)), [])

    items[:] = filter(is_wanted, items)
    for item, (pattern, reason) in itertools.product(items, EXPECTED_FAILURES.items()):
        if re.search(pattern, item.name):
            item.add_marker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))


@pytest.fixture(autouse=True)
def arm_target(request):
    global _target
    _target = request.param
