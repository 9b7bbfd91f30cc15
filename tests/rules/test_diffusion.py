"""The fused layers of diffusion models. No CPU kernel runs them, so NumPy is the oracle."""

import math

import numpy as np
import pytest

from onnxgrad.files.reader import load
from onnxgrad.model.weights.defaults import find_weights

from .nodes import OneNode, randoms, sigmoid

IMAGE = randoms(x=(2, 3, 2, 6), gamma=(6,), beta=(6,))


def group_norm(x, gamma, beta):
    parts = np.split(x, 2, axis=3)
    spreads = [np.sqrt(part.var((1, 2, 3), keepdims=True) + 0.1) for part in parts]
    centred = [part - part.mean((1, 2, 3), keepdims=True) for part in parts]
    return np.concatenate([a / b for a, b in zip(centred, spreads, strict=True)], 3) * gamma + beta


def test_group_norm_with_silu():
    def formula(**given):
        return group_norm(**given) * sigmoid(group_norm(**given))

    OneNode("ms.GroupNorm", IMAGE, groups=2, activation=1, epsilon=0.1).check_formula(formula)


def test_group_norm_with_channels_first():
    def formula(x, **rest):
        return group_norm(x.transpose(0, 2, 3, 1), **rest).transpose(0, 3, 1, 2)

    given = IMAGE | randoms(x=(2, 6, 3, 2))
    node = OneNode("ms.GroupNorm", given, groups=2, activation=0, epsilon=0.1, channels_last=0)
    node.check_formula(formula)


@pytest.mark.parametrize("shape", [(2, 3, 2, 6), (2, 1, 1, 6), (2, 6)], ids=str)
def test_skip_group_norm(shape):
    def formula(x, skip, bias, **rest):
        total = x + (skip[:, None, None] if skip.ndim == 2 else skip) + bias
        return {"y": group_norm(total, **rest), "total": total}

    given = IMAGE | randoms(skip=shape, bias=(6,))
    node = OneNode("ms.SkipGroupNorm", given, "y total", groups=2, activation=0, epsilon=0.1)
    node.check_formula(formula)


def test_convolution_with_channels_last():
    def formula(x, w, b):
        padded = np.pad(x, [(0, 0), (1, 0), (0, 1), (0, 0)])
        windows = np.lib.stride_tricks.sliding_window_view(padded, (2, 3), (1, 2))[:, ::2]
        return np.einsum("nyxcij,mijc->nyxm", windows, w) + b

    given = randoms(x=(2, 5, 4, 4), w=(5, 2, 3, 4), b=(5,))
    node = OneNode("ms.NhwcConv", given, pads=[1, 0, 0, 1], strides=[2, 1], kernel_shape=[2, 3])
    node.check_formula(formula)


def test_bias_split_gelu():
    def formula(x, bias):
        linear, gate = np.split(x + bias, 2, axis=2)
        return linear * gate * (1 + np.vectorize(math.erf)(gate / math.sqrt(2))) / 2

    OneNode("ms.BiasSplitGelu", randoms(x=(2, 3, 8), bias=(8,))).check_formula(formula)


def test_bias_add():
    node = OneNode("ms.BiasAdd", randoms(x=(2, 3, 4), bias=(4,), skip=(2, 3, 4)))
    node.check_formula(lambda x, bias, skip: x + bias + skip)


@pytest.mark.parametrize(
    "shapes", [{"q": (2, 3, 2, 3, 4)}, {"q": (2, 3, 8), "k": (2, 5, 2, 2, 4)}], ids=["qkv", "kv"]
)
def test_attention_with_packed_projections(shapes):
    def formula(q, k=None):
        parts = [*np.moveaxis(q, 3, 0)] if k is None else [q, *np.moveaxis(k, 3, 0)]
        weights = np.exp(np.einsum("bqhd,bkhd->bhqk", parts[0].reshape(2, 3, 2, 4), parts[1]) / 2)
        weights /= weights.sum(-1, keepdims=True)
        return np.einsum("bhqk,bkhd->bqhd", weights, parts[2]).reshape(2, 3, 8)

    OneNode("ms.MultiHeadAttention", randoms(**shapes), num_heads=2).check_formula(formula)


def test_the_scale_and_shift_of_a_norm_train():
    node = OneNode("ms.GroupNorm", IMAGE, stored="gamma beta", groups=2, activation=0)
    reasons = [weight.reason for weight in find_weights(load(node.model)).values()]
    assert reasons == ["a weight of GroupNorm", "a bias of GroupNorm"]
