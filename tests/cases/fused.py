import itertools

import numpy as np

from .case import Between, Case


def fused(name, nodes, outputs="y", **inputs):
    nodes = nodes.replace("ms.", "com.microsoft.")
    return Case(name, nodes, outputs, domains={"com.microsoft": 1}, single=True, **inputs)


def int32(*values):
    return np.array(values, np.int32)


def stored_as(batch, rows, columns, transposed, rows_first):
    first, last = (columns, rows) if transposed else (rows, columns)
    return (first, batch, last) if rows_first else (batch, first, last)


def attention(name, attributes="", rest="", outputs="y", width=12, **inputs):
    call = f"ms.Attention<num_heads=2{attributes}>(x, w, b{rest})"
    nodes = f"{', '.join(outputs.split())} = {call}"
    shapes = {"x": (2, 3, 2), "w": Between(-1, 1, (2, width)), "b": Between(-1, 1, (width,))}
    return fused(f"ms_Attention_{name}", nodes, outputs, **shapes | inputs)


def multi_head(name, attributes="", rest="", outputs="y", **inputs):
    call = f"ms.MultiHeadAttention<num_heads=2{attributes}>(q, k, v{rest})"
    nodes = f"{', '.join(outputs.split())} = {call}"
    shapes = {"q": (2, 2, 4), "k": (2, 3, 4), "v": (2, 3, 4)}
    return fused(f"ms_MultiHeadAttention_{name}", nodes, outputs, **shapes | inputs)


def rotary(name, attributes, x, positions, pairs):
    nodes = f"y = ms.RotaryEmbedding<{attributes}>(x, at, cos, sin)"
    tables = {"cos": (4, pairs), "sin": (4, pairs)}
    return fused(f"ms_RotaryEmbedding_{name}", nodes, x=x, at=np.array(positions), **tables)


def grouped(name, attributes, length, past, last_keys, rest="", packed=False, **inputs):
    """Query heads in groups of two, with the smallest head size that the kernel takes."""
    batch, size = len(last_keys), 16 if "rotary" in attributes else 8
    heads = {"q": 4} if packed else {"q": 2, "k": 1, "v": 1}
    shapes = {n: Between(-1, 1, (batch, length, count * size)) for n, count in heads.items()}
    shapes |= dict.fromkeys(("old_k", "old_v") if past else (), (batch, 1, past, size))
    given = ", ".join(n if n in shapes else '""' for n in ("q", "k", "v", "old_k", "old_v"))
    nodes = (
        f"y, new_k, new_v = ms.GroupQueryAttention<num_heads=2, kv_num_heads=1{attributes}>"
        f"({given}, last, total{rest})"
    )
    lengths = {"last": int32(*last_keys), "total": np.int32(max(last_keys) + 1)}
    name = f"ms_GroupQueryAttention_{name}"
    return fused(name, nodes, "y new_k new_v", **shapes, **lengths, **inputs)


CONV_ACTIVATIONS = {
    "Relu": "",
    "Tanh": "",
    "Sigmoid": "",
    "LeakyRelu": ", activation_params=[0.2]",
    "Clip": ", activation_params=[-0.75, 1.25]",
    "HardSigmoid": ", activation_params=[0.3, 0.4]",
}
GEMM_ACTIVATIONS = {
    "Relu": "",
    "Softsign": "",
    "LeakyRelu": ", activation_alpha=0.2",
    "HardSigmoid": ", activation_alpha=0.3, activation_beta=0.4",
    "Selu": ", activation_alpha=1.2, activation_gamma=0.7",
}
MASKS = {
    "ends": int32(2, 3),
    "ends_and_starts": int32(2, 3, 0, 1),
    "keys": int32([1, 0, 1], [1, 1, 0]),
}
NORM = {"x": (2, 2, 4), "s": (4,)}
EMBEDDINGS = {
    "fixed": "words places parts s b",
    "ids": int32([0, 2, 2], [1, 0, 2]),
    "words": (3, 4),
    "places": (4, 4),
    "s": (4,),
    "b": (4,),
}
SQUARE = {"k": (2, 2, 4), "v": (2, 2, 4)}

CASES = [
    *(
        fused(
            f"ms_FusedMatMul_{i}{j}{m}{n}",
            f"y = ms.FusedMatMul<alpha=0.5, transA={i}, transB={j}, transBatchA={m},"
            f" transBatchB={n}>(a, b)",
            a=stored_as(2, 3, 4, i, m),
            b=stored_as(2, 4, 1, j, n),
        )
        for i, j, m, n in itertools.product((0, 1), repeat=4)
        if m == n == 0 or i == j
    ),
    fused(
        "ms_FusedMatMul_vector", "y = ms.FusedMatMul<transA=1, transB=1>(a, b)", a=(3,), b=(2, 3)
    ),
    fused(
        "ms_FusedMatMul_undoing_a_Transpose",
        "t = Transpose<perm=[1, 0]>(b) y = ms.FusedMatMul<transB=1>(a, t)",
        a=(2, 3),
        b=(3, 4),
    ),
    *(
        fused(
            f"ms_FusedGemm_{name}",
            f'y = ms.FusedGemm<activation="{name}", transB=1, alpha=0.5{more}>(a, b, c)',
            a=(2, 3),
            b=(4, 3),
            c=(4,),
        )
        for name, more in GEMM_ACTIVATIONS.items()
    ),
    *(
        fused(
            f"ms_FusedConv_{name}",
            f'y = ms.FusedConv<activation="{name}", pads=[1, 0, 0, 0]{more}>(x, w, b, z)',
            fixed="w",
            x=(1, 2, 2, 3),
            w=Between(-0.5, 0.5, (2, 2, 2, 2)),
            b=(2,),
            z=(1, 2, 2, 2),
        )
        for name, more in CONV_ACTIVATIONS.items()
    ),
    fused("ms_Gelu", "y = ms.Gelu(x)", x=(2, 3)),
    fused("ms_BiasGelu", "y = ms.BiasGelu(x, b)", x=(2, 3), b=(3,)),
    fused("ms_FastGelu", "y = ms.FastGelu(x)", x=(2, 3)),
    fused("ms_FastGelu_bias", "y = ms.FastGelu(x, b)", x=(2, 3), b=(3,)),
    fused("ms_QuickGelu", "y = ms.QuickGelu(x)", x=(2, 3)),
    fused("ms_QuickGelu_alpha", "y = ms.QuickGelu<alpha=1.0>(x)", x=(2, 3)),
    fused("ms_SimplifiedLayerNormalization", "y = SimplifiedLayerNormalization(x, s)", **NORM),
    fused(
        "ms_SimplifiedLayerNormalization_two_axes",
        "y = SimplifiedLayerNormalization<axis=1, epsilon=0.1>(x, s)",
        x=(2, 2, 3),
        s=(2, 3),
    ),
    fused(
        "ms_SkipLayerNormalization",
        'y, "", "", total = ms.SkipLayerNormalization<epsilon=0.1>(x, skip, s, shift, b)',
        "y total",
        **NORM,
        skip=(2, 2, 4),
        shift=(4,),
        b=(4,),
    ),
    fused(
        "ms_SkipLayerNormalization_shared_skip",
        "y = ms.SkipLayerNormalization(x, skip, s)",
        **NORM,
        skip=(2, 4),
    ),
    fused(
        "ms_SkipLayerNormalization_after_Expand",
        "size = Shape(x) skip = Expand(row, size) y = ms.SkipLayerNormalization(x, skip, s)",
        **NORM,
        row=(4,),
    ),
    fused(
        "ms_SkipSimplifiedLayerNormalization",
        'y, "", "", total = ms.SkipSimplifiedLayerNormalization<epsilon=0.1>(x, skip, s, b)',
        "y total",
        **NORM,
        skip=(2, 2, 4),
        b=(4,),
    ),
    fused(
        "ms_EmbedLayerNormalization",
        "y, ends, total = ms.EmbedLayerNormalization<epsilon=0.1>"
        "(ids, kinds, words, places, parts, s, b, mask)",
        "y ends total",
        **EMBEDDINGS,
        kinds=int32([0, 0, 1], [0, 1, 1]),
        parts=(2, 4),
        mask=int32([1, 1, 0], [1, 1, 1]),
    ),
    fused(
        "ms_EmbedLayerNormalization_positions",
        'y, ends = ms.EmbedLayerNormalization<epsilon=0.1>(ids, "", words, places, "", s, b, "", at)',
        "y ends",
        **EMBEDDINGS,
        at=int32([3, 1, 1]),
    ),
    attention("plain"),
    attention("causal", ", unidirectional=1, scale=0.4"),
    attention("narrow_values", ", qkv_hidden_sizes=[4, 4, 2]", width=10),
    *(attention(f"mask_of_{name}", "", ", mask", mask=mask) for name, mask in MASKS.items()),
    attention("mask_of_pairs", "", ", mask", mask=np.tile(np.tri(3, dtype=np.int32).T, (2, 1, 1))),
    attention("mild_mask", ", mask_filter_value=-1.0", ", mask", mask=int32([0, 0, 0], [1, 0, 1])),
    attention(
        "mild_causal_mask",
        ", mask_filter_value=-1.0, unidirectional=1",
        ", mask",
        mask=int32([0, 1, 1], [1, 0, 1]),
    ),
    attention("bias", "", ', mask, "", extra', mask=MASKS["keys"], extra=(1, 2, 3, 3)),
    attention("past", ", unidirectional=1", ', "", past', "y present", past=(2, 2, 2, 1, 2)),
    multi_head("cross", ", scale=0.4", v=(2, 3, 2)),
    multi_head("biases", "", ', b, "", extra', b=Between(-1, 1, (12,)), extra=(2, 1, 2, 3)),
    *(multi_head(f"mask_of_{n}", "", ', "", mask', mask=MASKS[n]) for n in ("ends", "keys")),
    multi_head("mask_with_offsets", "", ', "", mask', mask=int32(2, 3, 0, 2, 4, 0, 3, 6)),
    multi_head("causal", ", unidirectional=1", **SQUARE),
    multi_head("causal_cross", ", unidirectional=1"),
    multi_head("causal_few_keys", ", unidirectional=1", q=(2, 3, 4), **SQUARE),
    multi_head("causal_lone_query", ", unidirectional=1", q=(2, 1, 4)),
    multi_head("cached_cross", "", ", b", k=(2, 2, 3, 2), v=(2, 2, 3, 2), b=Between(-1, 1, (12,))),
    multi_head(
        "past",
        ", unidirectional=1",
        ', "", "", "", old_k, old_v',
        "y new_k new_v",
        **SQUARE,
        old_k=(2, 2, 1, 2),
        old_v=(2, 2, 1, 2),
    ),
    grouped("padded_prompt", "", 3, 0, [2, 1]),
    grouped("window", ", local_window_size=2", 4, 0, [3]),
    grouped("packed", ", scale=0.5", 2, 0, [1], packed=True),
    grouped("next_token", "", 1, 2, [2, 1]),
    grouped("roomy_cache", "", 1, 3, [1]),
    grouped("capped", ", softcap=0.5", 2, 1, [2], ', "", "", "", extra', extra=(1, 2, 2, 3)),
    grouped("rotary", ", do_rotary=1", 2, 1, [2], ", cos, sin", cos=(3, 8), sin=(3, 8)),
    grouped("rotary_prompt", ", do_rotary=1", 2, 0, [1, 0], ", cos, sin", cos=(2, 8), sin=(2, 8)),
    rotary("halves", "interleaved=0", (2, 2, 8), [[0, 3], [2, 1]], 2),
    rotary("interleaved", "interleaved=1", (1, 2, 3, 4), [1], 2),
    rotary("partial", "num_heads=2, rotary_embedding_dim=4", (1, 2, 12), [[3, 1]], 2),
    fused(
        "ms_DequantizeLinear",
        "y = ms.DequantizeLinear<axis=0>(q, s, zero)",
        q=np.array([[1, -2, 3], [4, 0, -1]], np.int8),
        s=(2,),
        zero=np.array([1, -1], np.int8),
    ),
]
