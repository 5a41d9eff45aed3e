"""Makes quantized, half-precision and fused variants of a model, as ONNX Runtime's manual says to."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace

import onnx

from benchmarks.feeds import Feeds


def static_int8(calibration: Callable[[], Feeds], original: Path, path: Path) -> None:
    """QDQ nodes around every layer, with unsigned activations and a scale for each channel of the weights."""
    from onnxruntime import quantization
    from onnxruntime.quantization.onnx_model import ONNXModel

    batches = [calibration()]
    reader = SimpleNamespace(get_next=lambda: batches.pop() if batches else None)
    quantization.quantize_static(
        onnx.load(original), path, reader, per_channel=True, activation_type=quantization.QuantType.QUInt8
    )
    # It absorbs each Clip and leaves the limits behind, of which every session would warn.
    model = ONNXModel(onnx.load(path))
    model.remove_unused_constant()
    onnx.save(model.model, path)


def dynamic_int8(original: Path, path: Path) -> None:
    from onnxruntime import quantization

    model = onnx.load(original)
    # The tool transposes weights and then trips on the shapes that the exporter noted for them.
    model.graph.ClearField("value_info")
    quantization.quantize_dynamic(model, path)


def float16(original: Path, path: Path) -> None:
    from onnxruntime.transformers.onnx_model import OnnxModel

    model = OnnxModel(onnx.load(original))
    model.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True)
    model.save_model_to_file(str(path))


def fused_bert(original: Path, path: Path) -> None:
    """With com.microsoft's Attention, EmbedLayerNormalization, SkipLayerNormalization and BiasGelu."""
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(str(original), "bert", opt_level=0).save_model_to_file(str(path))
