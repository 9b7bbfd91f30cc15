"""Files that PyTorch's two exporters really write, trained beside the modules that they came from.

The other tests in this folder imitate the exporters' metadata, so that they run without PyTorch.
"""

import copy
import warnings

import numpy as np
import pytest

from onnxgrad import SGD, ModelError, Notice, Trainer, value_and_grad

from ...support import assert_close, normal, run

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional
pytestmark = pytest.mark.torch

DYNAMO, UNOPTIMIZED, TORCHSCRIPT = "dynamo", "unoptimized", "torchscript"
EXPORTERS = {
    DYNAMO: {"dynamo": True},
    UNOPTIMIZED: {"dynamo": True, "optimize": False},
    TORCHSCRIPT: {"dynamo": False},
}
VECTORS, SEQUENCES, IMAGES = normal(5, 4), normal(5, 3, 4), normal(5, 2, 6, 6)
TOKENS = np.arange(15).reshape(5, 3) % 7
RATE = 0.1


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b = nn.Linear(4, 4), nn.Linear(4, 4)


class ScaleAndBuffer(Net):
    """Only the exporter's record shows that the scalar trains and that the matrix does not."""

    def __init__(self):
        super().__init__()
        self.knob = nn.Parameter(torch.tensor(0.7))
        self.register_buffer("projection", torch.randn(4, 4))

    def forward(self, x):
        return self.b(self.a(x).tanh() @ self.projection) * self.knob


class DetachedFactor(Net):
    def forward(self, x):
        h = self.a(x).tanh()
        return self.b(h * h.detach() + h)


class DetachedWeight(Net):
    def forward(self, x):
        h = self.a(x).tanh()
        return self.b(F.linear(h, self.a.weight.detach()))


class DetachedBranch(Net):
    """Without the detach, the two calls of `b` are alike, and the optimizer keeps only one."""

    def forward(self, x):
        h = self.a(x).tanh()
        return self.b(h.detach()) * self.b(h).sigmoid()


class DetachedTwice(Net):
    """The optimizer merges the two calls of `b`, which does no harm as both are detached."""

    def forward(self, x):
        h = self.a(x).tanh()
        stopped = h.detach()
        return self.b(stopped).tanh() + self.b(stopped).sigmoid() * h


class DetachedClone(Net):
    """The optimizer drops the clone, which is the only call that names the detach."""

    def forward(self, x):
        h = self.a(x).tanh()
        return self.b(h) * h.detach().clone()


class Rounding(Net):
    def forward(self, x):
        h = self.a(x) * 3
        return self.b(h + (h.round() - h).detach())


class SoftEstimate(Net):
    def forward(self, x):
        h = self.a(x)
        return self.b(h + (h.tanh() - h).detach())


class Padded(Net):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(7, 4, padding_idx=2)

    def forward(self, x):
        return self.b(self.a(self.table(x)).tanh())


class TiedEmbedding(Net):
    def __init__(self):
        super().__init__()
        self.table, self.out = nn.Embedding(7, 4), nn.Linear(4, 7, bias=False)
        self.out.weight = self.table.weight

    def forward(self, x):
        return self.out(self.b(self.a(self.table(x)).tanh()))


class TiedDecoder(Net):
    def forward(self, x):
        return self.b(self.a(x).tanh() @ self.a.weight)


class CalledTwice(Net):
    def forward(self, x):
        return self.b(self.a(self.a(x).tanh()).tanh())


class WideAndCalledTwice(Net):
    """Its matrix is too large for the optimizer to notice that the two transposes are equal."""

    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(4, 40), nn.Linear(40, 40)

    def forward(self, x):
        return self.b(self.b(self.a(x)).tanh())


class FreshNorms(Net):
    """Both norms start as ones and zeros, which the exporters store once."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.LayerNorm(4), nn.LayerNorm(4)

    def forward(self, x):
        return self.second(self.b(self.first(self.a(x)).tanh()))


class ClonedLayers(Net):
    def __init__(self):
        super().__init__()
        self.b = copy.deepcopy(self.a)

    def forward(self, x):
        return self.b(self.a(x).tanh())


class ClonedBranches(ClonedLayers):
    def forward(self, x):
        return self.a(x).tanh() * self.b(x)


class ZeroBiases(Net):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 4, 3)
        for layer in (self.conv, self.a):
            nn.init.zeros_(layer.bias)

    def forward(self, x):
        return self.b(self.a(self.conv(x).tanh().mean((2, 3))).tanh())


class ClassToken(Net):
    def __init__(self):
        super().__init__()
        self.token = nn.Parameter(torch.randn(1, 1, 4))

    def forward(self, x):
        h = self.a(torch.cat([self.token.expand(x.shape[0], -1, -1), x], 1)).tanh()
        return self.b(h[:, 0] * h.mean(1))


class Pruned(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", (torch.rand(4, 4) > 0.5).float())

    def forward(self, x):
        return self.b(F.linear(x, self.a.weight * self.mask, self.a.bias).tanh())


class FlippedKernel(Net):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 2, 3, padding=1)

    def forward(self, x):
        return F.conv2d(self.conv(x).tanh(), self.conv.weight.permute(1, 0, 3, 2), padding=1)


class FreshTransformer(nn.Module):
    """Its layers are clones of one, with packed projections and biases of zeros."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def forward(self, x):
        return self.encoder(x)


class CrossedDetaches(Net):
    """Without their detach, the two products are alike, and the optimizer keeps only one."""

    def forward(self, x):
        p, q = self.a(x), self.b(x)
        first = p.detach() * q
        second = p * q.detach()
        return first + 2 * second


def exported(module, x, exporter, folder):
    path = folder / "model.onnx"
    with warnings.catch_warnings(action="ignore"):
        names = {"input_names": ["x"], "output_names": ["y"]}
        torch.onnx.export(
            module.eval(), (torch.tensor(x),), path, verbose=False, **names, **EXPORTERS[exporter]
        )
    return path


def assert_trains_alike(module, x, path, **options):
    """Three steps give PyTorch's losses, and a saved file that answers as its module does."""
    trainer = Trainer(path, "mse", SGD(RATE), threads=1, **options)
    optimizer = torch.optim.SGD(module.parameters(), RATE)
    before = module(torch.tensor(x)).detach().numpy()
    target = normal(*before.shape, seed=1)
    for _ in range(3):
        optimizer.zero_grad()
        loss = F.mse_loss(module(torch.tensor(x)), torch.tensor(target))
        loss.backward()
        optimizer.step()
        assert trainer.step({"x": x, "target": target}) == pytest.approx(loss.item(), rel=1e-5)
    after = module(torch.tensor(x)).detach().numpy()
    assert np.abs(after - before).max() > 1e-2
    trainer.save(path.with_name("tuned.onnx"))
    assert_close(run(path.with_name("tuned.onnx"), x=x)["y"], after, 1e-5)


def cases(*rows):
    """Each row is a network, its input, its exporters, and any further arguments of the test."""
    return [
        pytest.param(net, x, exporter, *rest, id=f"{net.__name__}-{exporter}")
        for net, x, exporters, *rest in rows
        for exporter in exporters
    ]


@pytest.mark.filterwarnings("error::onnxgrad.Notice")
@pytest.mark.parametrize(
    "net, x, exporter",
    cases(
        (ScaleAndBuffer, VECTORS, [DYNAMO]),
        (DetachedFactor, VECTORS, [DYNAMO, UNOPTIMIZED]),
        (DetachedWeight, VECTORS, [DYNAMO]),
        (DetachedBranch, VECTORS, [UNOPTIMIZED]),
        (DetachedTwice, VECTORS, [DYNAMO]),
        (DetachedClone, VECTORS, [UNOPTIMIZED]),
        (Rounding, VECTORS, [DYNAMO, TORCHSCRIPT]),
        (SoftEstimate, VECTORS, [DYNAMO]),
        (Padded, TOKENS, [DYNAMO]),
        (TiedEmbedding, TOKENS, [DYNAMO, TORCHSCRIPT]),
        (TiedDecoder, SEQUENCES, [DYNAMO, TORCHSCRIPT]),
        (CalledTwice, SEQUENCES, [DYNAMO, TORCHSCRIPT]),
        (WideAndCalledTwice, SEQUENCES, [DYNAMO]),
        (FreshNorms, SEQUENCES, [DYNAMO, TORCHSCRIPT]),
        (ClonedLayers, VECTORS, [DYNAMO, TORCHSCRIPT]),
        (ClonedLayers, SEQUENCES, [DYNAMO, TORCHSCRIPT]),
        (ClonedBranches, VECTORS, [UNOPTIMIZED, TORCHSCRIPT]),
        (ZeroBiases, IMAGES, [DYNAMO, TORCHSCRIPT]),
        (ClassToken, SEQUENCES, [DYNAMO, TORCHSCRIPT]),
        (FreshTransformer, SEQUENCES, [DYNAMO, UNOPTIMIZED, TORCHSCRIPT]),
        (CrossedDetaches, VECTORS, [UNOPTIMIZED]),
        (Pruned, VECTORS, [UNOPTIMIZED]),
        (FlippedKernel, IMAGES, [UNOPTIMIZED]),
    ),
)
def test_training_follows_pytorch(tmp_path, net, x, exporter):
    module = net()
    assert_trains_alike(module, x, exported(module, x, exporter, tmp_path))


@pytest.mark.parametrize(
    "net, x, exporter",
    cases((DetachedFactor, VECTORS, [DYNAMO]), (Rounding, VECTORS, [TORCHSCRIPT])),
)
def test_gradients_stop_where_pytorch_stops_them(tmp_path, net, x, exporter):
    module, given = net(), torch.tensor(x, requires_grad=True)
    path = exported(module, x, exporter, tmp_path)
    module(given).sum().backward()
    expected = {name: w.grad.numpy() for name, w in [("x", given), *module.named_parameters()]}

    _, gradients = value_and_grad(path)({"x": x})
    assert gradients.keys() == expected.keys()
    for name, gradient in gradients.items():
        assert_close(gradient, expected[name], 1e-5, name)

    _, of_the_file = value_and_grad(path, stop_gradient=False)({"x": x})
    assert np.abs(of_the_file["x"] - expected["x"]).max() > 1e-2


@pytest.mark.parametrize(
    "net, x, exporter, message",
    cases(
        (DetachedBranch, VECTORS, [DYNAMO], r"detach\(\) before .* could not be placed"),
        (DetachedClone, VECTORS, [DYNAMO], r"detach\(\) before .* could not be placed"),
        (CrossedDetaches, VECTORS, [DYNAMO], r"detach\(\) before .* could not be placed"),
        (ClonedBranches, VECTORS, [DYNAMO], "merged two calls of a layer.*'b.weight'"),
        (Pruned, VECTORS, [DYNAMO], "'a.weight' already masked"),
        (FlippedKernel, IMAGES, [DYNAMO, TORCHSCRIPT], "one parameter .* stored twice"),
    ),
)
def test_a_file_that_would_train_differently_is_refused(tmp_path, net, x, exporter, message):
    """The message advises `optimize=False`, and the first test shows that those exports train."""
    path = exported(net(), x, exporter, tmp_path)
    with pytest.raises(ModelError, match=f"{message}.*optimize=False"):
        Trainer(path, "mse")


def test_a_lost_detach_is_pointed_out_by_the_name_that_restores_it(tmp_path):
    module = SoftEstimate()
    path = exported(module, VECTORS, TORCHSCRIPT, tmp_path)
    with pytest.warns(Notice, match=r"cancels itself.*stop_gradient=\['/Sub_output_0'\]"):
        Trainer(path, "mse")
    assert_trains_alike(module, VECTORS, path, stop_gradient="/Sub_output_0")


def test_a_padding_row_that_torchscript_does_not_record_is_pointed_out(tmp_path):
    with pytest.warns(Notice, match="'table.weight' has a row of zeros"):
        Trainer(exported(Padded(), TOKENS, TORCHSCRIPT, tmp_path), "mse")
