"""Groups, unfreezing, sample weights, per-sample gradients and rounding, beside PyTorch."""

import numpy as np
import pytest

from onnxgrad import Adam, AdamW, Trainer

from ..models import DIGITS, assert_same_weights, initializers
from ..support import normal, parse

torch = pytest.importorskip("torch")
F = torch.nn.functional
pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore::onnxgrad.Notice")]

BATCHES = [
    {"x": np.abs(normal(6, 1, 8, 8, seed=k)), "target": (np.arange(6) + k) % 10} for k in range(6)
]


def digits_losses(w, x, target):
    x = x / (x.amax((2, 3), keepdim=True) + 1)
    for layer in ("conv1", "conv2"):
        x = F.elu(F.conv2d(x, w[f"{layer}.weight"], w[f"{layer}.bias"], padding=1))
    scores = F.linear(F.max_pool2d(x, 2).flatten(1), w["classifier.weight"], w["classifier.bias"])
    return F.cross_entropy(scores, target, reduction="none")


def tensors(arrays):
    return {name: torch.tensor(x) for name, x in arrays.items()}


def test_groups_unfreezing_and_sample_weights():
    w = {
        name: x.requires_grad_(name[1] == "l") for name, x in tensors(initializers(DIGITS)).items()
    }
    theirs = torch.optim.AdamW(
        [
            {
                "params": [x],
                "lr": 1e-3 if "conv" in name else 1e-2,
                "weight_decay": 0.2 * ("weight" in name),
            }
            for name, x in w.items()
        ]
    )
    groups = [{"weights": "conv*", "lr": 1e-3}, {"weights": "*.bias", "weight_decay": 0}]
    trainer = Trainer(DIGITS, optimizer=AdamW(1e-2, weight_decay=0.2, groups=groups), train="cl*")
    for done, batch in enumerate(BATCHES):
        if done == 3:
            trainer.set_trainable()
            w = {name: x.requires_grad_() for name, x in w.items()}
        weights = np.abs(normal(6, seed=done))
        loss = (digits_losses(w, **tensors(batch)) * torch.tensor(weights)).sum() / weights.sum()
        theirs.zero_grad(), loss.backward(), theirs.step()
        assert trainer.step(batch | {"sample_weight": weights}) == pytest.approx(loss.item(), 1e-5)
    assert_same_weights(trainer.weights, {name: x.detach().numpy() for name, x in w.items()}, 1e-4)


def test_per_sample_gradients():
    def one(w, x, target):
        return digits_losses(w, x[None], target[None])[0]

    each = torch.func.vmap(torch.func.grad_and_value(one), in_dims=(None, 0, 0))
    expected, losses = each(tensors(initializers(DIGITS)), *tensors(BATCHES[0]).values())
    found, gradients = Trainer(DIGITS).gradients(BATCHES[0], per_sample=True)
    np.testing.assert_allclose(found, losses, atol=1e-5)
    assert_same_weights(gradients, {name: g.numpy() for name, g in expected.items()}, 1e-5)


def test_fake_quantization():
    levels, batch = (
        np.clip(normal(4, 3) * 150, -128, 127).astype(np.int8),
        {"x": normal(8, 4), "target": normal(8, 3)},
    )
    text = "g (float[n, 4] x) => (float[n, 3] y) { w = DequantizeLinear(q, s) y = MatMul(x, w) }"
    trainer = Trainer(parse(text, q=levels, s=np.float32(2**-8)), "mse", Adam(1e-3), train="q")
    w = torch.tensor(levels * np.float32(2**-8), requires_grad=True)
    theirs, (x, target) = torch.optim.Adam([w], 1e-3), tensors(batch).values()
    for _ in range(20):
        loss = F.mse_loss(x @ torch.fake_quantize_per_tensor_affine(w, 2**-8, 0, -128, 127), target)
        theirs.zero_grad(), loss.backward(), theirs.step()
        assert trainer.step(batch) == pytest.approx(loss.item(), 1e-5)
    np.testing.assert_allclose(trainer.weights["q"], w.detach(), atol=1e-5)
