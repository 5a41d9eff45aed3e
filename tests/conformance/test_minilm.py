"""A pretrained model, unchanged, from the Hugging Face Hub."""

import numpy as np
from huggingface_hub import hf_hub_download

from helpers import cpu_session, our_session
from ortkiln.backends.cpu.backend import CpuBackend


def test_minilm_runs_whole_at_any_size_from_one_compilation(rng, monkeypatch):
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    ours, reference = our_session(path, optimize=True), cpu_session(path, optimize=True)
    monkeypatch.delattr(CpuBackend, "build")

    for batch, length in [(1, 16), (1, 128), (1, 512), (8, 37)]:
        mask = (np.arange(length) < length - 4 * np.arange(batch)[:, None]).astype(np.int64)
        tokens = rng.integers(1000, 30000, (batch, length)) * mask
        feed = {"input_ids": tokens, "attention_mask": mask, "token_type_ids": np.zeros_like(mask)}
        np.testing.assert_allclose(ours.run(None, feed)[0], reference.run(None, feed)[0], rtol=0, atol=1e-4)

    assert len(ours.plan.partitions) == 1
    assert ours.plan.fusions == {
        "Attention": 6,
        "LayerNorm": 13,
        "Dense+Bias": 18,
        "Dense+Bias+Activation": 6,
        "Dense+Bias+Residual": 12,
    }
