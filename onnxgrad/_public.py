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
from .objectives.losses import Loss
from .runtime.functional import value_and_grad
from .training.folders import apply_state
from .training.head import Head
from .training.lora import LoRA
from .training.optimizers import SGD, Adam, AdamW, RMSprop
from .training.schedules import Schedule
from .training.trainer import Trainer

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "DataError",
    "Error",
    "Head",
    "LoRA",
    "Loss",
    "ModelError",
    "NonFiniteError",
    "NotDifferentiableError",
    "Notice",
    "RMSprop",
    "RunError",
    "Schedule",
    "Trainer",
    "UsageError",
    "add_gradients",
    "add_tangents",
    "apply_state",
    "value_and_grad",
]
