"""The named losses as functions of tensors, for use in an objective. See docs/objectives.md.

Each takes `reduction="mean"`, `"sum"` or `"none"`.
"""

from .objectives.ctc import ctc
from .objectives.losses import (
    bce,
    bce_with_logits,
    cosine,
    cross_entropy,
    dice,
    focal,
    huber,
    kl_div,
    l1,
    mse,
    nll,
)

__all__ = [
    "bce",
    "bce_with_logits",
    "cosine",
    "cross_entropy",
    "ctc",
    "dice",
    "focal",
    "huber",
    "kl_div",
    "l1",
    "mse",
    "nll",
]
