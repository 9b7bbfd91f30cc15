"""GroupQueryAttention, the attention of the language models that onnxruntime-genai builds."""

from typing import Any

import numpy as np

from onnxgrad.rulekit import Builder, RuleSet, Size, Tensor, UnsupportedError, row_rules

from .fused_layers import simplified_layer_normalization
from .heads import merge_heads, split_heads
from .kv_caches import Cache, is_blank, is_empty
from .missing_kernels import only_if
from .rotary import rotated

rules = RuleSet()

_NAME = "com.microsoft.GroupQueryAttention"
_LOWEST = float(np.finfo(np.float32).min)
_QUERY_NORM = 14
_IGNORED = ["kv_cache_bit_width"]
_NO_PAST = "GroupQueryAttention was told of earlier tokens, but its cache holds none"

rules.declare(
    _NAME,
    weights={11: "sinks", _QUERY_NORM: "query_norm_weight", _QUERY_NORM + 1: "key_norm_weight"},
    settings=(5, "a table of rotations or an attention mask"),
    # Not position_ids: in a prompt, the first sequence's first position serves for all.
    rows=row_rules.first_axis(0, 1, 2, 3, 4, 5, 10, 16),
)


@rules.decomposition(
    _NAME,
    ignores=_IGNORED,
    note="a quantized cache is refused; padding is allowed even where the cache slides",
)
def group_query_attention(
    op: Builder,
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_keys: Tensor,
    total_length: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    position_ids: Tensor | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
    query_norm: Tensor | None = None,
    key_norm: Tensor | None = None,
    query_counts: Tensor | None = None,
    *,
    outputs: int,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    scale: float = 0.0,
    softcap: float = 0.0,
    local_window_size: int = -1,
    sliding_window_cache: int = 0,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = -1,
    qk_output: int = 0,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float | None = None,
    k_norm_epsilon: float | None = None,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
) -> list[Tensor]:
    if {k_quant_type, v_quant_type} != {"NONE"}:
        raise UnsupportedError(
            "a quantized key and value cache is not supported: build the model with a float cache"
        )
    if sliding_window_cache and local_window_size <= 0:
        raise UnsupportedError("sliding_window_cache needs a positive local_window_size")
    if outputs > 3 and (sliding_window_cache or not qk_output):
        raise UnsupportedError("its fourth output needs qk_output, and a cache that does not slide")
    dtype, batch, length = query.dtype, op.dim(query, 0), op.dim(query, 1)
    total, window = op.vector([total_length]), local_window_size * sliding_window_cache
    # Training has no past, and then nothing has to be moved in or out of a cache.
    fresh = query_counts is None and (is_empty(past_key) or is_blank(past_key))
    q, k, v = _in_heads(op, query, key, value, num_heads, kv_num_heads, same_length=fresh)
    added, room = op.dim(k, 2), 0 if past_key is None else op.dim(past_key, 2)

    end = op.reshape(op.cast(last_keys, np.int64), [batch, 1]) + 1
    is_prompt = op.Equal(total, op.vector([length]))
    if fresh:
        first = earlier = op.constant([[0]])
        # The check is not on `end`, so that all layers share one mask.
        k = op.assume(op.checked(k, end <= length, _NO_PAST), k)
    elif query_counts is not None:
        first = earlier = end - op.reshape(op.cast(query_counts, np.int64), [batch, 1])
    else:
        end = end if window else op.Where(is_prompt, op.Min(end, total), end)
        first, earlier = op.Max(end - length, 0), op.Max(end - added, 0)
    cache = Cache(op, earlier, end, room, added, window, past_in_pool=not fresh)
    positions = first + op.arange(length)

    if query_norm is not None:
        q = _normalized(op, q, query_norm, q_norm_epsilon or qk_norm_epsilon)
    if key_norm is not None:
        k = _normalized(op, k, key_norm, k_norm_epsilon or qk_norm_epsilon)
    if do_rotary == 1:
        if cos is None or sin is None:
            raise UnsupportedError("do_rotary needs the tables of cosines and sines")
        at = positions if query_counts is None else op.Min(positions, end - 1)
        if position_ids is not None:
            at = _given_positions(op, position_ids, q, is_prompt if query_counts is None else None)
        tables = op.widened(cos), op.widened(sin)
        q = rotated(op, q, at, *tables, rotary_interleaved)
        k = rotated(op, k, at if fresh else op.slice(at, 1, 0, added), *tables, rotary_interleaved)
    k, v = cache.pool(past_key, k), cache.pool(past_value, v)

    visible = _visible(op, cache, positions, causal, local_window_size)
    offsets, unmasked = op.constant(0.0), visible
    if bias is not None:
        offsets = _bias_of_pool(op, op.widened(bias), cache)
        unmasked = visible & (offsets > _LOWEST)
    offsets = op.Where(unmasked, offsets, _LOWEST)
    if sinks is None and smooth_softmax == 1:
        sinks = op.full([num_heads], 0, np.float32)
    scores, weights, y = _attend(op, q, k, v, offsets, sinks, scale, softcap)
    if bias is not None or local_window_size == 0:  # then a query may have no key to attend to
        any_key = op.ReduceMax(op.cast(unmasked, np.float32), [3])
        y = op.assume(y * any_key, y)

    results = [merge_heads(op, y), k, v]
    if not (fresh and is_empty(past_key)):
        with_padding = query_counts is None and not window
        results[1:] = (cache.present(pool, total, with_padding) for pool in (k, v))
    if outputs > 3:
        shown = op.slice(scores if qk_output == 1 else weights, 3, 0, op.dim(k, 2))
        shown = op.assume(op.Where(visible, shown, 0), shown)
        results.append(cache.picked(shown, 3, op.Unsqueeze(op.arange(total), [0])))
    return [op.cast(result, dtype) for result in results[:outputs]]


def _kernel_refuses(*inputs: Tensor | None, sliding_window_cache: int, **_: Any) -> bool:
    """Whether the CPU kernel lacks this form: query and key norms, or a sliding cache's prompt."""
    normalizes = any(x is not None for x in inputs[_QUERY_NORM : _QUERY_NORM + 2])
    return normalizes or bool(sliding_window_cache and (is_empty(inputs[3]) or is_blank(inputs[3])))


rules.rewrite(_NAME, ignores=_IGNORED)(only_if(_kernel_refuses, group_query_attention))


def _in_heads(
    op: Builder,
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    heads: int,
    groups: int,
    same_length: bool,
) -> list[Tensor]:
    """Half precision is widened, since the mask's penalty would overflow it."""
    if key is None or value is None:
        counts = [heads, groups, groups]
        return op.split(split_heads(op, op.widened(query), sum(counts)), 1, counts)
    q = split_heads(op, op.widened(query), heads)
    batch, _, length, size = op.dims(q)
    # With the query's sizes, the products below provably broadcast nothing.
    sizes = [batch, length if same_length else op.dim(key, 1), groups, size]
    return [q, *(op.move_axis(op.reshape(op.widened(x), sizes), 2, 1) for x in (key, value))]


def _normalized(op: Builder, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return op.assume(simplified_layer_normalization(op, x, op.widened(weight), epsilon=epsilon), x)


def _given_positions(op: Builder, given: Tensor, q: Tensor, is_prompt: Tensor | None) -> Tensor:
    """In a prompt the kernel reads only the very first position, and counts on from there."""
    batch, _, length, _ = op.dims(q)
    flat = op.reshape(given, [op.count(given)])
    own = op.reshape(op.slice(flat, 0, 0, batch * length), [batch, length])
    if is_prompt is None:
        return own
    return op.assume(op.Where(is_prompt, op.slice(flat, 0, 0, 1) + op.arange(length), own), own)


def _visible(op: Builder, cache: Cache, positions: Tensor, causal: int, window: int) -> Tensor:
    """Which entries of the pool each query attends to, alike for all heads."""
    last = cache.end - 1
    # Padding sees what the last token before it sees.
    queries = op.Unsqueeze(op.Min(positions, last) if causal else last, [1, 3])
    keys = op.Unsqueeze(cache.positions(), [1, 2])
    visible = keys <= queries
    return visible & (keys > queries - window) if window >= 0 else visible


def _bias_of_pool(op: Builder, bias: Tensor, cache: Cache) -> Tensor:
    """The bias has a column for each position, whatever the cache has dropped."""
    if not cache.past_in_pool:
        return bias
    at = op.Min(cache.positions(), op.vector([op.dim(bias, 3) - 1]))
    batch, (_, heads, length, columns) = op.dim(at, 0), op.dims(bias)
    at = op.Expand(op.Unsqueeze(at, [1, 2]), op.vector([1, heads, length, 1]))
    return op.GatherElements(
        op.Expand(bias, op.vector([batch, heads, length, columns])), at, axis=3
    )


def _attend(
    op: Builder,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor,
    sinks: Tensor | None,
    scale: float,
    softcap: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Scores, weights and results. A group's query heads are stacked, so no key is repeated."""
    batch, heads, length, size = op.dims(q)
    groups, keys = op.dims(k)[1:3]
    if sinks is not None:
        # A sink is one more key, whose score is given and whose value is zero.
        nothing = op.full([batch, groups, 1, size], 0, k.dtype)
        k, v = op.Concat(k, nothing, axis=2), op.Concat(v, nothing, axis=2)
        offsets = op.pad(offsets, 3, 0, 1)
        sinks = op.pad(op.reshape(op.widened(sinks), [heads, 1, 1]), 2, keys, 0)
        keys = keys + 1
        k, v = (op.reshape(x, [batch, groups, keys, size]) for x in (k, v))
    factor = op.constant(scale) if scale else op.Reciprocal(op.Sqrt(op.scalar(size, q.dtype)))
    stack: list[Size] = [batch, groups, heads // groups * length]
    scaled = op.reshape(q * (factor / softcap if softcap > 0 else factor), [*stack, size])
    products = op.reshape(scaled @ op.move_axis(k, 2, 3), [batch, heads, length, keys])
    scores = op.Tanh(products) * softcap if softcap > 0 else products
    for term in (offsets, sinks):
        scores = scores if term is None else op.assume(scores + term, products)
    weights = op.Softmax(scores, axis=-1)
    return scores, weights, op.reshape(op.reshape(weights, [*stack, keys]) @ v, op.dims(q))
