"""Seven classifiers in PyTorch, each with the shape of a batch."""

import itertools

import torch
from torch import nn


class Skip(nn.Module):
    def __init__(self, *layers, shortcut=None):
        super().__init__()
        self.branch, self.shortcut = nn.Sequential(*layers), shortcut or nn.Identity()

    def forward(self, x):
        return self.branch(x) + self.shortcut(x)


class Encoder(nn.Module):
    """The size of all-MiniLM-L6-v2."""

    def __init__(self):
        from transformers import BertConfig, BertModel

        super().__init__()
        config = BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
        self.body, self.classifier = BertModel(config, add_pooling_layer=False), nn.Linear(384, 10)

    def forward(self, ids):
        return self.classifier(self.body(ids).last_hidden_state.mean(dim=1))


class Decoder(nn.Module):
    """The size of distilgpt2, with an output matrix of its own."""

    def __init__(self):
        from transformers import GPT2Config, GPT2Model

        super().__init__()
        self.body = GPT2Model(GPT2Config(n_layer=6, use_cache=False))
        self.vocabulary = nn.Linear(768, 50257, bias=False)

    def forward(self, ids):
        hidden = self.body(ids, attention_mask=torch.ones_like(ids)).last_hidden_state
        return self.vocabulary(hidden).reshape(-1, 50257)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.LSTM(128, 256, num_layers=2, batch_first=True)
        self.classifier = nn.Linear(256, 10)

    def forward(self, x):
        steps, _ = self.body(x)
        return self.classifier(steps[:, -1])


def perceptron():
    hidden = [layer for width in (784, 128) for layer in (nn.Linear(width, 128), nn.ELU())]
    return nn.Sequential(*hidden, nn.Linear(128, 10))


def small_convnet():
    layers = []
    for before, after in itertools.pairwise((1, 32, 64)):
        layers += [nn.Conv2d(before, after, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 7 * 7, 10))


def pooled_classifier(layers, width):
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10))


# Both image networks lack batch normalization, which an export folds into the convolutions.


def resnet18():
    layers, width = [nn.Conv2d(3, 64, 7, 2, 3), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for wider in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = wider // width
        shortcut = nn.Conv2d(width, wider, 1, stride) if stride > 1 else None
        pair = nn.Conv2d(width, wider, 3, stride, 1), nn.ReLU(), nn.Conv2d(wider, wider, 3, 1, 1)
        layers += [Skip(*pair, shortcut=shortcut), nn.ReLU()]
        width = wider
    return pooled_classifier(layers, width)


def mobilenet():
    layers, width = [nn.Conv2d(3, 16, 3, 2, 1), nn.ReLU6()], 16
    for out, blocks, first_stride in ((24, 2, 2), (32, 3, 2), (64, 3, 2), (96, 2, 1), (160, 2, 2)):
        for stride in [first_stride] + [1] * (blocks - 1):
            inner = 6 * width
            block = [nn.Conv2d(width, inner, 1), nn.ReLU6()]
            block += [nn.Conv2d(inner, inner, 3, stride, 1, groups=inner), nn.ReLU6()]
            block.append(nn.Conv2d(inner, out, 1))
            layers += [Skip(*block)] if out == width else block
            width = out
    return pooled_classifier(layers, width)


WORKLOADS = {
    "mlp": (perceptron, (32, 784)),
    "cnn": (small_convnet, (64, 1, 28, 28)),
    "resnet18": (resnet18, (8, 3, 224, 224)),
    "mobilenet": (mobilenet, (8, 3, 160, 160)),
    "minilm": (Encoder, (16, 64)),
    "distilgpt2": (Decoder, (2, 128)),
    "lstm": (Recurrent, (32, 64, 128)),
}


def instantiate(name):
    """The same module, inputs and labels in every process."""
    torch.manual_seed(1)
    make, shape = WORKLOADS[name]
    module = make().eval()
    for parameter in module.parameters():
        parameter.data.add_(torch.randn(parameter.shape), alpha=1e-3)  # or export merges equal ones
    x = torch.randint(30000, shape) if make in (Encoder, Decoder) else torch.randn(shape)
    return module, x, torch.randint(10, (x.numel() if make is Decoder else len(x),))
