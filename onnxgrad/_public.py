"""The names that `onnxgrad` exports. A released name is never removed."""

from .adapters.head import Head
from .adapters.lora import LoRA
from .data.images import Images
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
from .export.applying import apply_state
from .gradients.functions import value_and_grad
from .gradients.jacobians import hessian, jacobian
from .gradients.pytorch import to_torch
from .gradients.transforms import add_gradients, add_tangents
from .objectives.named import Loss
from .optim.optimizers import SGD, Adam, AdamW, RMSprop
from .optim.schedules import Schedule
from .training.trainer import Trainer

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "DataError",
    "Error",
    "Head",
    "Images",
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
    "hessian",
    "jacobian",
    "to_torch",
    "value_and_grad",
]
