"""PyTorch's Adam and SGD on the small MLP, in NumPy: the oracle for groups and unfreezing."""

import numpy as np

from ..models import initializers, mlp, mlp_loss_and_gradients


class Reference:
    """Each weight has its own options, state and count of updates."""

    def __init__(self):
        self.weights = {name: x.astype(float) for name, x in initializers(mlp()).items()}
        self.state = {}

    def gradients(self, batch):
        return mlp_loss_and_gradients(self.weights, **batch)[1]

    def adamw(self, name, g, lr, weight_decay=0.01, betas=(0.9, 0.999), eps=1e-8):
        count, first, second = self.state.get(name, (0, 0, 0))
        first, second = (
            betas[0] * first + (1 - betas[0]) * g,
            betas[1] * second + (1 - betas[1]) * g * g,
        )
        self.state[name] = count + 1, first, second
        first, second = (
            x / (1 - beta ** (count + 1)) for x, beta in zip((first, second), betas, strict=True)
        )
        decayed = self.weights[name] * (1 - lr * weight_decay)
        self.weights[name] = decayed - lr * first / (np.sqrt(second) + eps)

    def sgd(self, name, g, lr, momentum=0.0, dampening=0.0):
        is_first = name not in self.state
        self.state[name] = g if is_first else momentum * self.state[name] + (1 - dampening) * g
        self.weights[name] = self.weights[name] - lr * self.state[name]
