import numpy as np

from ..support import ints
from .case import Between, Case

HEADS = {"q": (2, 2, 2, 2), "k": (2, 1, 3, 2), "v": (2, 1, 3, 3)}
PACKED = {"q": (1, 2, 4), "k": (1, 2, 2), "v": (1, 2, 3)}
ROW_MASKED = np.array([[False, False, False], [True, False, True]])

CASES = [
    Case("Attention_causal", "y = Attention<is_causal=1>(q, k, v)", opset=23, **HEADS),
    Case(
        "Attention_bias",
        "y = Attention<scale=0.8, softcap=1.5>(q, k, v, m)",
        opset=23,
        m=(2, 3),
        **HEADS,
    ),
    Case("Attention_masked_row", "y = Attention(q, k, v, m)", opset=23, m=ROW_MASKED, **HEADS),
    Case(
        "Attention_key_counts",
        'y = Attention<is_causal=1>(q, k, v, "", "", "", n)',
        opset=24,
        n=ints(1, 3),
        **HEADS,
    ),
    Case(
        "Attention_window",
        "y = Attention<left_window_size=0, right_window_size=1>(q, k, v)",
        opset=25,
        **HEADS,
    ),
    *(
        Case(
            f"Attention_cache_showing_{mode}",
            f"y, keys, values, shown = Attention<q_num_heads=2, kv_num_heads=1, softcap=2.0, qk_matmul_output_mode={mode}>(q, k, v, m, pk, pv)",
            outputs="y keys values shown",
            opset=24,
            m=(2, 3),
            pk=(1, 1, 1, 2),
            pv=(1, 1, 1, 3),
            **PACKED,
        )
        for mode in range(4)
    ),
    Case(
        "RotaryEmbedding_positions",
        "y = RotaryEmbedding(x, c, s, p)",
        opset=23,
        x=(1, 2, 3, 4),
        c=(4, 2),
        s=(4, 2),
        p=ints(0, 2, 2)[None],
    ),
    Case(
        "RotaryEmbedding_partial",
        "y = RotaryEmbedding<num_heads=2, interleaved=1, rotary_embedding_dim=2>(x, c, s)",
        opset=23,
        x=(1, 2, 8),
        c=(1, 2, 1),
        s=(1, 2, 1),
    ),
    Case("TensorScatter_linear", "y = TensorScatter(c, u)", opset=24, c=(2, 3, 2), u=(2, 2, 2)),
    Case(
        "TensorScatter_circular",
        'y = TensorScatter<mode="circular">(c, u, i)',
        opset=24,
        c=(2, 2, 3, 1),
        u=(2, 2, 2, 1),
        i=ints(2, 4),
    ),
    Case(
        "LinearAttention_gated_delta",
        "y, state = LinearAttention<q_num_heads=2, kv_num_heads=1>(q, k, v, past, decay, beta)",
        outputs="y state",
        opset=27,
        single=True,
        past=(1, 1, 2, 3),
        decay=Between(-1, 0, (1, 2, 1)),
        beta=Between(0, 1, (1, 2, 1)),
        **PACKED,
    ),
    Case(
        "LinearAttention_plain",
        'y, state = LinearAttention<q_num_heads=2, kv_num_heads=1, update_rule="linear">(q, k, v)',
        opset=27,
        single=True,
        **PACKED,
    ),
    Case(
        "CausalConvWithState",
        'y, state = CausalConvWithState<activation="silu">(x, w, b, past)',
        outputs="y state",
        opset=27,
        fixed="w",
        x=(1, 2, 3),
        w=(2, 1, 3),
        b=(2,),
        past=(1, 2, 2),
    ),
    Case(
        "CausalConvWithState_fresh",
        "y, state = CausalConvWithState(x, w)",
        opset=27,
        fixed="w",
        x=(1, 2, 3),
        w=(2, 1, 2),
    ),
]
