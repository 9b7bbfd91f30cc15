import numpy as np

from ..support import ints
from .case import Between, Case


def conv(name, attributes, x, w, operator="Conv", filters=None):
    call = f"y = {operator}{f'<{attributes}>' if attributes else ''}(x, w, b)"
    return Case(f"{operator}_{name}", call, fixed="w", x=x, w=w, b=(filters or w[0],))


def deconv(name, attributes, x, w, group=1):
    return conv(name, attributes, x, w, "ConvTranspose", w[1] * group)


POOL_FORMS = {
    "tiling": "kernel_shape=[2, 2], strides=[2, 2]",
    "overlapping": "kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]",
    "lopsided": "kernel_shape=[2, 3], pads=[0, 2, 1, 0]",
    "ceil": "kernel_shape=[3, 2], strides=[2, 2], ceil_mode=1",
    "ceil_into_padding": "kernel_shape=[2, 2], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1",
    "dilated": "kernel_shape=[2, 2], dilations=[2, 1], strides=[1, 2]",
    "same_upper": 'kernel_shape=[2, 3], strides=[2, 2], auto_pad="SAME_UPPER"',
    "same_dilated": 'kernel_shape=[2, 2], dilations=[2, 1], auto_pad="SAME_UPPER"',
    "same_sparse": 'kernel_shape=[1, 1], strides=[4, 5], auto_pad="SAME_UPPER"',
    "same_lower": 'kernel_shape=[2, 2], strides=[1, 2], auto_pad="SAME_LOWER"',
}
POOLS = {
    "MaxPool": "MaxPool<",
    "AveragePool": "AveragePool<",
    "AveragePool_with_pads": "AveragePool<count_include_pad=1, ",
    "LpPool": "LpPool<p=3, ",
}
CHANNELS = {"s": (3,), "b": (3,)}
STATISTICS = {"m": (3,), "v": Between(0.5, 2, (3,))}

CASES = [
    *(
        Case(f"MatMul_{len(a)}d_{len(b)}d", "y = MatMul(a, b)", a=a, b=b)
        for a, b in [
            ((3,), (3,)),
            ((3,), (3, 2)),
            ((2, 3), (3,)),
            ((2, 3), (3, 4)),
            ((2, 2, 3), (3, 2)),
            ((3,), (2, 3, 2)),
            ((2, 2, 3), (3,)),
            ((2, 3), (2, 3, 2)),
            ((2, 1, 2, 3), (3, 3, 2)),
        ]
    ),
    Case("MatMul_transposed", "t = Transpose(b) y = MatMul(a, t)", a=(2, 2, 3), b=(4, 3)),
    *(
        Case(
            f"Gemm_{i}{j}",
            f"y = Gemm<transA={i}, transB={j}, alpha=0.5, beta=2.0>(a, b, c)",
            a=(3, 2) if i else (2, 3),
            b=(4, 3) if j else (3, 4),
            c=[(4,), (2, 1), (), (2, 4)][2 * i + j],
        )
        for i in (0, 1)
        for j in (0, 1)
    ),
    conv("plain", "", (2, 2, 4, 4), (3, 2, 3, 2)),
    conv("padded", "pads=[1, 1, 1, 1]", (2, 2, 3, 4), (2, 2, 3, 3)),
    conv("strided", "strides=[2, 3], pads=[1, 0, 2, 1]", (1, 2, 5, 6), (2, 2, 3, 2)),
    conv("dilated", "dilations=[2, 1], strides=[1, 2]", (1, 1, 5, 5), (2, 1, 2, 2)),
    conv("grouped", "group=2, pads=[1, 0, 1, 0]", (2, 4, 3, 3), (6, 2, 2, 2)),
    conv("depthwise", "group=3, pads=[1, 1, 1, 1]", (2, 3, 4, 3), (3, 1, 3, 3)),
    conv(
        "depthwise_strided",
        "group=2, pads=[1, 1, 1, 1], strides=[2, 2]",
        (2, 2, 4, 5),
        (2, 1, 3, 3),
    ),
    conv("pointwise", "", (2, 3, 2, 2), (4, 3, 1, 1)),
    conv("pointwise_strided", "strides=[2, 2]", (2, 3, 4, 3), (2, 3, 1, 1)),
    conv("wide_padding", "pads=[3, 2]", (1, 1, 3), (2, 1, 2)),
    conv("same_upper", 'auto_pad="SAME_UPPER", strides=[2, 2]', (1, 1, 5, 4), (2, 1, 2, 3)),
    conv("same_lower", 'auto_pad="SAME_LOWER"', (1, 2, 5), (2, 2, 4)),
    conv("same_sparse", 'auto_pad="SAME_UPPER", strides=[4]', (1, 2, 8), (2, 2, 1)),
    conv("same_cropped_upper", 'auto_pad="SAME_UPPER", strides=[3]', (1, 2, 6), (2, 2, 1)),
    conv("same_cropped_lower", 'auto_pad="SAME_LOWER", strides=[4]', (1, 2, 8), (2, 2, 1)),
    conv("valid", 'auto_pad="VALID", strides=[3]', (2, 2, 7), (2, 2, 2)),
    conv("3d", "strides=[1, 2, 1], pads=[0, 1, 0, 1, 0, 0]", (1, 2, 2, 4, 3), (2, 2, 2, 2, 2)),
    deconv("plain", "", (2, 2, 3, 2), (2, 3, 2, 2)),
    deconv(
        "strided",
        "strides=[2, 3], pads=[1, 0, 0, 1], output_padding=[1, 2]",
        (1, 2, 2, 3),
        (2, 2, 3, 2),
    ),
    deconv("grouped", "group=2, dilations=[2]", (2, 4, 3), (4, 3, 2), group=2),
    deconv("same_upper", 'auto_pad="SAME_UPPER", strides=[2]', (1, 2, 3), (2, 1, 3)),
    deconv("same_lower", 'auto_pad="SAME_LOWER", strides=[2]', (1, 2, 3), (2, 1, 5)),
    deconv("same_sparse", 'auto_pad="SAME_UPPER", strides=[3]', (1, 2, 3), (2, 1, 1)),
    deconv("output_shape", "strides=[2, 2], output_shape=[6, 5]", (1, 1, 3, 2), (1, 2, 3, 3)),
    deconv("3d", "strides=[2, 1, 2]", (1, 1, 2, 2, 2), (1, 2, 2, 2, 1)),
    *(
        Case(f"{pool}_{form}", f"y = {call}{attributes}>(x)", opset=22, x=(1, 2, 4, 5))
        for pool, call in POOLS.items()
        for form, attributes in POOL_FORMS.items()
        if (pool, form) != ("MaxPool", "same_sparse")  # onnxruntime cannot run it
    ),
    Case(
        "MaxPool_indices",
        "y, i = MaxPool<kernel_shape=[2], storage_order=1>(x)",
        "y i",
        x=(2, 2, 4),
    ),
    Case(
        "MaxPool_ceil_then_flatten",
        "p = MaxPool<kernel_shape=[2], strides=[2], pads=[1, 1], ceil_mode=1>(x) t = Tanh(p) f = Flatten(t) y = Softmax(f)",
        opset=22,
        x=(1, 2, 5),
    ),
    Case("AveragePool_overhang", "y = AveragePool<kernel_shape=[3], strides=[3]>(x)", x=(1, 2, 2)),
    Case("AveragePool_3d", "y = AveragePool<kernel_shape=[2, 1, 2]>(x)", x=(1, 1, 3, 2, 3)),
    Case(
        "MaxUnpool_overlapping",
        "p, i = MaxPool<kernel_shape=[3]>(x) y = MaxUnpool<kernel_shape=[3]>(p, i)",
        x=(1, 2, 6),
    ),
    *(
        Case(f"Global{kind}Pool", f"y = Global{kind}Pool(x)", x=(2, 2, 2, 3))
        for kind in ("Average", "Max", "Lp")
    ),
    Case("LayerNormalization", "y = LayerNormalization(x, s, b)", x=(2, 2, 3), **CHANNELS),
    Case(
        "LayerNormalization_statistics",
        "y, m, r = LayerNormalization<axis=1, epsilon=0.1>(x, s)",
        "y",
        x=(2, 2, 3),
        s=(2, 3),
    ),
    Case(
        "RMSNormalization", "y = RMSNormalization<axis=-2>(x, s)", opset=23, x=(2, 2, 3), s=(2, 3)
    ),
    Case("InstanceNormalization", "y = InstanceNormalization(x, s, b)", x=(2, 3, 2, 2), **CHANNELS),
    Case(
        "GroupNormalization",
        "y = GroupNormalization<num_groups=2>(x, s, b)",
        single=True,
        x=(2, 4, 3),
        s=(4,),
        b=(4,),
    ),
    Case(
        "BatchNormalization",
        "y = BatchNormalization(x, s, b, m, v)",
        x=(2, 3, 2),
        **CHANNELS,
        **STATISTICS,
    ),
    Case(
        "BatchNormalization_old",
        "y = BatchNormalization<spatial=1>(x, s, b, m, v)",
        opset=7,
        x=(2, 3),
        **CHANNELS,
        **STATISTICS,
    ),
    Case(
        "BatchNormalization_training",
        "m = Mul(s, b) v = Mul(s, s) y, u, w = BatchNormalization<training_mode=1>(x, s, b, m, v)",
        "y u w",
        x=(4, 3, 2),
        **CHANNELS,
    ),
    Case("MeanVarianceNormalization", "y = MeanVarianceNormalization(x)", x=(2, 2, 2, 2)),
    Case("LpNormalization_1", "y = LpNormalization<p=1, axis=0>(x)", x=(3, 2)),
    Case("LpNormalization_2", "y = LpNormalization(x)", x=(2, 3)),
    Case("LRN", "y = LRN<size=3, alpha=0.9, bias=2.0>(x)", x=(1, 4, 2, 2)),
    Case(
        "SoftmaxCrossEntropyLoss",
        "y, p = SoftmaxCrossEntropyLoss<ignore_index=1>(x, t, w)",
        "y p",
        x=(4, 3),
        t=ints(0, 1, 2, 2),
        w=Between(0.5, 2, (3,)),
    ),
    Case(
        "NegativeLogLikelihoodLoss",
        'y = NegativeLogLikelihoodLoss<reduction="none">(x, t)',
        x=(2, 3, 2),
        t=np.array([[0, 2], [1, 1]]),
    ),
    Case(
        "mlp",
        "h = Gemm(x, w, b) a = Tanh(h) y = MatMul(a, v)",
        x=(2, 3),
        w=(3, 4),
        b=(4,),
        v=(4, 2),
    ),
    Case(
        "cnn",
        """h = Conv<pads=[1, 1, 1, 1]>(x, w) a = Tanh(h)
        p = AveragePool<kernel_shape=[2, 2], strides=[2, 2]>(a) f = Flatten(p) y = Gemm(f, v)""",
        fixed="w",
        x=(2, 1, 4, 4),
        w=(2, 1, 3, 3),
        v=(8, 2),
    ),
    Case(
        "attention_block",
        """n = LayerNormalization(x, s) q = MatMul(n, wq) k = MatMul(n, wk)
        t = Transpose<perm=[0, 2, 1]>(k) a = MatMul(q, t) p = Softmax(a)
        h = MatMul(p, n) y = Add(x, h)""",
        x=(2, 3, 4),
        s=Between(0.5, 1, (4,)),
        wq=Between(-0.5, 0.5, (4, 2)),
        wk=Between(-0.5, 0.5, (4, 2)),
    ),
]
