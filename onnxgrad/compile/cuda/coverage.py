"""Which nodes onnxruntime's CUDA provider would leave to the CPU. Needs no GPU."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import onnx

from ...files.model import Model, opsets_of
from ...graph.schemas import read_attribute

# From the kernel registry of onnxruntime-gpu 1.32. An operator that is defined as a function is
# expanded only if the CPU has no kernel for it either, so some of those are here.
_NEVER = frozenset(
    """Acos Acosh AffineGrid Asin Asinh Atan Atanh BitCast BlackmanWindow Celu Col2Im ConvInteger
    Cosh CumProd DFT Det DynamicQuantizeLinear GlobalLpPool HammingWindow HannWindow Hardmax LpPool
    MaxRoiPool MaxUnpool Mean MeanVarianceNormalization MelWeightMatrix Multinomial Optional
    OptionalGetElement OptionalHasElement QLinearConv QLinearMatMul RegexFullMatch STFT Scale Sinh
    SplitToSequence StringConcat StringNormalizer StringSplit Tan TfIdfVectorizer Unique""".split()
)
_NEVER_OF_MICROSOFT = frozenset(
    """AttnLSTM CDist CropAndResize DynamicQuantizeLSTM DynamicQuantizeMatMul ExpandDims FusedGemm
    MatMulFpQ4 MatMulInteger16 MatMulIntegerToFloat MaxpoolWithMask MurmurHash3 NhwcMaxPool
    QEmbedLayerNormalization QGemm SparseToDenseMatMul Tokenizer Unique WordConvEmbedding""".split()
)
_NOT_FROM_OPSET_22 = frozenset(
    "Dropout Elu EyeLike InstanceNormalization MaxPool Selu ThresholdedRelu".split()
)


class Fallback(NamedTuple):
    node: str
    operator: str
    reason: str


def cpu_fallbacks(model: Model) -> Iterator[Fallback]:
    opset = opsets_of(model.proto).get("", 0)
    for node in (node for graph in model.graphs for node in graph.node):
        if reason := _why(node, opset):
            yield Fallback(node.name, node.op_type, reason)


def _why(node: onnx.NodeProto, opset: int) -> str | None:
    if _has_no_kernel(node):
        return "no CUDA kernel"
    if node.op_type in _NOT_FROM_OPSET_22 and opset >= 22:
        return f"no CUDA kernel at opset {opset}"
    settings = {attribute.name: read_attribute(attribute) for attribute in node.attribute}
    if node.op_type == "ConvTranspose":
        pads = settings.get("pads", [])
        if settings.get("auto_pad", "").startswith("SAME"):
            return "SAME padding"
        if pads[: len(pads) // 2] != pads[len(pads) // 2 :]:
            return "asymmetric pads"
    if node.op_type == "GRU" and not settings.get("linear_before_reset"):
        return "cuDNN needs linear_before_reset"
    if node.op_type == "LSTM" and any(node.input[7:]):
        return "cuDNN has no peepholes"
    return None


def _has_no_kernel(node: onnx.NodeProto) -> bool:
    if node.domain == "com.microsoft":
        return node.op_type in _NEVER_OF_MICROSOFT or node.op_type.startswith("QLinear")
    return node.domain == "ai.onnx.ml" or (not node.domain and node.op_type in _NEVER)
