"""The names that `onnxgrad` exports. A released name is never removed."""

from .data.examples import Examples
from .data.readers import register
from .engine.optim.optimizers import SGD, Adam, AdamW, RMSprop
from .engine.optim.schedules import Schedule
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
from .export.apply import apply_state
from .gradients.functions import value_and_grad
from .gradients.jacobians import hessian, jacobian
from .gradients.pytorch.to_torch import to_torch
from .gradients.transforms import add_gradients, add_tangents
from .loop.trainer import Trainer
from .model.adapters.head import Head
from .model.adapters.lora import LoRA
from .objectives.named import Loss
from .tasks.images.options import Images
from .tasks.images.task import ImageReader

register(ImageReader())

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "DataError",
    "Error",
    "Examples",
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
