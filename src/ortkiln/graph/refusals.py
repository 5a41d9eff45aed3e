"""What the CPU provider would make of inputs that fail one of our checks, for when it cannot be asked."""

from __future__ import annotations

from ortkiln.errors import RefusedRun, Status
from ortkiln.graph.core import Failure

# The operators whose CPU kernels call bad inputs invalid arguments. The others just fail.
_INVALID_ARGUMENT = frozenset(
    {
        *("Gather", "GatherND", "GatherBlockQuantized", "Scatter", "ScatterElements", "ScatterND", "MaxUnpool"),
        *("Slice", "Split", "Tile", "Expand", "DepthToSpace", "SpaceToDepth", "Range", "OneHot", "RoiAlign"),
        *("Gemm", "FusedGemm", "Einsum", "MatMulNBits", "ConvTranspose", "GRU", "LSTM", "RNN", "BiasGelu", "FastGelu"),
        "DynamicQuantizeLSTM",
        *("BatchNormalization", "InstanceNormalization", "LayerNormalization", "RMSNormalization"),
        *("SimplifiedLayerNormalization", "SkipLayerNormalization", "SkipSimplifiedLayerNormalization"),
        *("EmbedLayerNormalization", "GroupQueryAttention", "MultiHeadAttention", "QAttention", "RotaryEmbedding"),
    }
)
# The kernels that do either, with the words of our messages for what they call an invalid argument.
_SOMETIMES_INVALID = {
    "Attention": "mask_index",
    "Conv": "does not fit",
    "FusedConv": "does not fit",
    "GatherElements": "reach beyond",
    "Pad": "cannot pad",
}
# These kernels have no answer for the values that we refuse, and older releases do not look for them, but crash.
_UNGUARDED = frozenset({"Div", "Mod", "MatMulNBits", "MaxUnpool", "RoiAlign", "RotaryEmbedding"})


def is_final(failure: Failure) -> bool:
    """Whether the CPU provider must not be asked. A check of shapes has them as its values."""
    return failure.origin.partition(" ")[0] in _UNGUARDED and not failure.values and not failure.assumed


class FailedCheck(RefusedRun):
    """The inputs contradict a check that is no assumption."""

    def __init__(self, failure: Failure, details: str) -> None:
        operator = failure.origin.partition(" ")[0]
        words = _SOMETIMES_INVALID.get(operator)
        is_invalid = operator in _INVALID_ARGUMENT or (words is not None and words in failure.message)
        super().__init__(f"{failure.origin}: {details}", Status.INVALID_ARGUMENT if is_invalid else Status.FAIL)
        self.origin = failure.origin
        self.is_final = is_final(failure)
