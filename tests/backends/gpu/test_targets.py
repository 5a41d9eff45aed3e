"""Code for GPUs that are absent: it is compiled and inspected, not run."""

import re

import numpy as np
import onnx
import pytest

import ortkiln
from helpers import assert_matches_reference, normal, parse
from ortkiln.backends.gpu import backend, matrix_units, targets
from ortkiln.backends.gpu.discovery import GpuInfo, list_gpus
from ortkiln.options import Options

TARGETS = [
    ("cuda", "sm_80", "exact"),
    ("cuda", "sm_80", "tf32"),
    ("cuda", "sm_90", "bf16"),
    ("hip", "gfx942", "fp16"),
    ("hip", "gfx1100", "bf16"),
    ("hip", "gfx1030", "exact"),
    ("vulkan", None, "exact"),
    ("metal", None, "exact"),
]


def transformer(rng):
    return parse(
        """g (int64[1, 40] ids, float[40, 40] mask) => (float[1, 40, 32] y) {
            x = Gather(table, ids)
            q = MatMul(x, w)
            a = Attention<q_num_heads = 2, kv_num_heads = 2>(q, x, x, mask)
            s = Add(a, x)
            y = LayerNormalization(s, gain)
        }""",
        opset=23,
        table=normal(rng, 50, 32),
        w=normal(rng, 32, 32) / 6,
        gain=normal(rng, 32),
    )


def convolutional(rng):
    return parse(
        """g (float[1, 3, 20, 20] x) => (float[1, 16, 1, 1] y) {
            c = Conv<pads = [1, 1, 1, 1]>(x, w)  r = Relu(c)  y = GlobalAveragePool(r)
        }""",
        w=normal(rng, 16, 3, 3, 3),
    )


def no_gpu(driver, index):
    raise ortkiln.BackendUnavailable("there is none")


def compiled(model, folder, driver, arch, precision="exact"):
    options = {"target_arch": arch, "precision": precision}
    report = ortkiln.compile(model, folder / "compiled.onnx", f"iree-{driver}", **options)
    assert not report.plan.declined
    return onnx.load(folder / "compiled.onnx")


@pytest.mark.parametrize("make", [transformer, convolutional])
@pytest.mark.parametrize(("driver", "arch", "precision"), TARGETS)
def test_models_compile_whole(rng, tmp_path, monkeypatch, make, driver, arch, precision):
    monkeypatch.setattr(backend, "find_gpu", no_gpu)

    [node] = compiled(make(rng), tmp_path, driver, arch, precision).graph.node

    attributes = {attribute.name: attribute.s for attribute in node.attribute}
    assert node.op_type == "EPContext"
    assert attributes["hardware_architecture"].decode().startswith(f"iree-{driver} {arch or ''}")
    if driver == "hip":  # shuffles and matrix units count on it
        lanes = re.findall(rb"\.wavefront_size(.)", attributes["ep_cache_context"])
        assert set(map(ord, lanes)) == {targets.find_target(driver, arch).subgroup_size}
    if driver == "cuda":
        ptx = attributes["ep_cache_context"].decode("latin-1")
        assert set(re.findall(r"\.target (\w+)", ptx)) == {"sm_89" if arch == "sm_90" else arch}
        assert ptx.count(".entry") == ptx.count(f".maxntid {targets.WORKGROUP_SIZE}, 1, 1")
        assert "shfl.sync.bfly" in ptx
        assert ("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32" in ptx) == (precision == "bf16")
        assert ("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32" in ptx) == (precision == "tf32")


def test_a_cuda_kernel_is_not_given_the_shared_memory_of_others(rng, tmp_path):
    """IREE sums it over an executable, each of which is one PTX module."""
    [node] = compiled(transformer(rng), tmp_path, "cuda", "sm_80").graph.node

    [code] = [attribute.s for attribute in node.attribute if attribute.name == "ep_cache_context"]
    sharing = [module for module in code.split(b".target sm_80")[1:] if b"__dynamic_shared_memory__" in module]
    assert len(sharing) > 1
    assert {module.count(b".entry") for module in sharing} == {1}


@pytest.mark.skipif(not list_gpus("vulkan"), reason="there is no Vulkan device")
def test_a_transformer_runs_on_vulkan(rng):
    mask = np.where(np.tri(40), 0, np.finfo(np.float32).min).astype(np.float32)
    feed = {"ids": rng.integers(0, 50, (1, 40)), "mask": mask}

    assert_matches_reference(transformer(rng), feed, tolerance=(1e-4, 1e-4), options={"driver": "vulkan"})


@pytest.mark.parametrize(
    ("driver", "name", "message"),
    [
        ("cuda", None, "is needed.*sm_80.*sm_90"),
        ("cuda", "gfx942", "is 'gfx942'.*sm_80"),
        ("hip", "gfx9", "gfx942.*gfx1100"),
        ("vulkan", "portable+fp8", "portable"),
        ("metal", "sm_80", "apple"),
    ],
)
def test_a_missing_or_wrong_architecture_lists_the_valid_ones(driver, name, message):
    with pytest.raises(ortkiln.OptionError, match=message):
        targets.find_target(driver, name)


@pytest.mark.parametrize(
    ("driver", "device", "runs", "does_not_run"),
    [
        ("cuda", "sm_86", ["sm_70", "sm_86"], ["sm_89", "sm_90", "gfx942"]),
        ("cuda", "sm_100", ["sm_80", "sm_90", "sm_100"], [""]),
        ("hip", "gfx942", ["gfx942"], ["gfx90a", "gfx950"]),
        ("vulkan", "portable-fp16", ["portable-fp16", "portable-int64-fp16"], ["portable", "portable-fp16+fp64"]),
    ],
)
def test_a_device_takes_only_code_that_it_can_run(monkeypatch, driver, device, runs, does_not_run):
    monkeypatch.setattr(backend, "find_gpu", lambda *_: GpuInfo(driver, 0, "Some GPU", "", False, device))
    monkeypatch.setattr(backend, "_architecture", lambda gpu: gpu.architecture)

    here = backend.GpuBackend(driver, Options(), pytest.fail)
    asked = backend.GpuBackend(driver, Options(target_arch=does_not_run[0] or None), pytest.fail)

    assert (here.identity["target"], here.obstacle) == (device, None)
    assert [name for name in runs + does_not_run if here.can_run(name)] == runs
    assert (asked.obstacle is None) == (not does_not_run[0])


def test_precision_stays_exact_without_a_matrix_unit():
    warnings = []

    opened = backend.GpuBackend("cuda", Options(target_arch="sm_70", precision="bf16"), warnings.append)

    assert opened.precision == "exact"
    assert "precision stays exact" in warnings[0]


@pytest.mark.parametrize("arch", ["sm_80", "gfx942", "gfx1100", "gfx1201"])
def test_the_lanes_of_a_matrix_unit_cover_its_blocks(arch):
    target = targets.find_target("cuda" if arch.startswith("sm") else "hip", arch)
    rows = matrix_units.ROWS

    def places(layout):
        return sorted(place for lane in range(target.subgroup_size) for place in layout(lane))

    for unit in target.matrix_units.values():
        assert set(places(unit.left)) == set(np.ndindex(rows, 8 * unit.per_word))
        assert set(places(unit.right)) == set(np.ndindex(unit.columns, 8 * unit.per_word))
        assert places(unit.sums) == list(np.ndindex(rows, unit.columns))
