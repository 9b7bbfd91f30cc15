"""Forms that onnxruntime runs only on a GPU are decomposed as they are read, to run anywhere."""

import functools
from collections.abc import Callable
from typing import Any

from onnxgrad.rulekit import Builder, Tensor


def only_if(test: Callable[..., object], decomposition: Callable[..., Any]) -> Callable[..., Any]:
    """A rewrite that applies `decomposition` where `test` holds for the inputs and attributes."""

    @functools.wraps(decomposition)
    def rewrite(op: Builder, *inputs: Tensor | None, **attributes: Any) -> Any:
        return decomposition(op, *inputs, **attributes) if test(*inputs, **attributes) else None

    return rewrite
