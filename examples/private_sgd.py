"""DP-SGD: each row's gradient is clipped, and noise is added to their sum.

A privacy accountant turns RATE, NOISE and STEPS into a guarantee. For real data, also draw the
noise from a secure generator with a secret seed.
"""

from importlib import resources

import numpy as np

import onnxgrad

ROWS, RATE, STEPS = 1400, 0.1, 200  # RATE is each row's chance to be in a batch
CLIP, NOISE = 1.0, 1.0

bundled = resources.files("onnxgrad_models")
digits = dict(np.load(bundled / "digits.npz"))
held_out = {name: array[ROWS:] for name, array in digits.items()}

trainer = onnxgrad.Trainer(bundled / "digits.onnx", "cross_entropy", onnxgrad.Adam(0.01))
print(f"held-out accuracy before: {trainer.evaluate(held_out)['accuracy']:.1%}")

random = np.random.default_rng(0)
for _ in range(STEPS):
    rows = np.flatnonzero(random.random(ROWS) < RATE)
    _, each = trainer.gradients({name: x[rows] for name, x in digits.items()}, per_sample=True)
    norms = np.sqrt(sum(np.square(g).reshape(len(rows), -1).sum(1) for g in each.values()))
    factors = CLIP / np.maximum(norms, CLIP)
    noisy = {
        name: np.einsum("r,r...->...", factors, g) + random.normal(0, NOISE * CLIP, g.shape[1:])
        for name, g in each.items()
    }
    trainer.apply_gradients({name: total / (RATE * ROWS) for name, total in noisy.items()})

print(f"after {STEPS} private steps: {trainer.evaluate(held_out)['accuracy']:.1%}")
