"""The names that `onnxgrad` exports. A released name is never removed."""

from .autodiff.transforms import add_gradients, add_tangents
from .errors import (
    DataError,
    Error,
    ModelError,
    NonFiniteError,
    NotDifferentiableError,
    Notice,
    RunError,
    UsageError,
)

__all__ = [
    "DataError",
    "Error",
    "ModelError",
    "NonFiniteError",
    "NotDifferentiableError",
    "Notice",
    "RunError",
    "UsageError",
    "add_gradients",
    "add_tangents",
]
