"""Chains of image layers, as ONNX text and as float64 NumPy with hand-derived gradients."""

from dataclasses import dataclass

import numpy as np

from ..support import parse


@dataclass
class Window:
    kernel: tuple = (3, 3)
    strides: tuple = (1, 1)
    pads: tuple = (0, 0, 0, 0)
    dilations: tuple = (1, 1)

    def __str__(self):
        names = ("kernel_shape", "strides", "pads", "dilations")
        return ", ".join(f"{n}={list(v)}" for n, v in zip(names, vars(self).values(), strict=True))

    def _padded(self, x, fill):
        widths = [(0, 0), (0, 0), self.pads[::2], self.pads[1::2]]
        return np.pad(x, widths, constant_values=fill)

    def _views(self, padded):
        for tap in np.ndindex(self.kernel):
            each = zip(tap, self.kernel, self.dilations, self.strides, strict=True)
            rows, columns = (slice(t * d, (t + 1 - k) * d or None, s) for t, k, d, s in each)
            yield padded[:, :, rows, columns]

    def taps(self, x, fill=0):
        return np.stack(list(self._views(self._padded(x, fill))), axis=2)

    def spread(self, taps, shape):
        total = self._padded(np.zeros(shape), 0)
        for index, view in enumerate(self._views(total)):
            view += taps[:, :, index]
        return total[:, :, self.pads[0] :, self.pads[1] :][:, :, : shape[2], : shape[3]]


class Net:
    """Each method adds a layer to `self.y`, and a function that takes its cotangent back."""

    def __init__(self, x, draw):
        self.x, self.y, self._draw = x, x.astype(float), draw
        self.weights, self.gradients, self._lines, self._backs = {}, {}, [], []

    def _add(self, text, y, back):
        count = len(self._lines)
        self._lines.append(f"v{count + 1} = {text.format(x=f'v{count}')}")
        self.y = y
        self._backs.append(back)
        return self

    def _weight(self, *shape):
        name = f"w{len(self.weights)}"
        self.weights[name] = self._draw(shape).astype(np.float32)
        return name, self.weights[name].astype(float)

    def conv(self, filters, group=1, **window):
        x, window = self.y, Window(**window)
        (name, w), (bias, b) = (
            self._weight(filters, x.shape[1] // group, *window.kernel),
            self._weight(filters),
        )
        taps = window.taps(x)
        batch, _, _, *area = taps.shape
        columns, rows = taps.reshape(batch, group, w[0].size, -1), w.reshape(group, -1, w[0].size)

        def back(g):
            grouped = g.reshape(batch, group, filters // group, -1)
            self.gradients[name] = (grouped @ columns.swapaxes(2, 3)).sum(0).reshape(w.shape)
            self.gradients[bias] = g.sum((0, 2, 3))
            return window.spread((rows.swapaxes(1, 2) @ grouped).reshape(taps.shape), x.shape)

        y = (rows @ columns).reshape(batch, filters, *area) + b[:, None, None]
        return self._add(f"Conv<{window}, group={group}>({{x}}, {name}, {bias})", y, back)

    def conv_transpose(self, filters, **window):
        x, window = self.y, Window(**window)
        (name, w), (bias, b) = (
            self._weight(x.shape[1], filters, *window.kernel),
            self._weight(filters),
        )
        each = zip(x.shape[2:], window.strides, window.kernel, window.dilations, strict=True)
        sizes = np.array([(n - 1) * s + (k - 1) * d + 1 for n, s, k, d in each])
        shape = (len(x), filters, *(sizes - window.pads[:2] - window.pads[2:]))
        flat = w.reshape(*w.shape[:2], -1)

        def back(g):
            taps = window.taps(g)
            dw = np.tensordot(x, taps, ([0, 2, 3], [0, 3, 4]))
            self.gradients[name], self.gradients[bias] = dw.reshape(w.shape), g.sum((0, 2, 3))
            return np.einsum("nfkhw,cfk->nchw", taps, flat, optimize=True)

        y = window.spread(np.einsum("nchw,cfk->nfkhw", x, flat, optimize=True), shape)
        return self._add(
            f"ConvTranspose<{window}>({{x}}, {name}, {bias})", y + b[:, None, None], back
        )

    def max_pool(self, **window):
        x, window = self.y, Window(**window)
        taps = window.taps(x, -np.inf)
        first = taps.argmax(2, keepdims=True) == np.arange(taps.shape[2])[:, None, None]
        return self._add(
            f"MaxPool<{window}>({{x}})",
            taps.max(2),
            lambda g: window.spread(first * g[:, :, None], x.shape),
        )

    def relu(self):
        x = self.y
        return self._add("Relu({x})", np.maximum(x, 0), lambda g: g * (x > 0))

    def relu6(self):
        x = self.y
        return self._add("Clip({x}, zero, six)", x.clip(0, 6), lambda g: g * (x == x.clip(0, 6)))

    def scale_channels(self):
        x, (name, w) = self.y, self._weight(self.y.shape[1], 1, 1)

        def back(g):
            self.gradients[name] = (g * x).sum((0, 2, 3)).reshape(w.shape)
            return g * w

        return self._add(f"Mul({{x}}, {name})", x * w, back)

    def hide(self, mask):
        """Minus infinity, as a model puts it before a pool."""
        name = f"mask{len(self._lines)}"
        self.weights[name] = mask
        text = f"Where({name}, lowest, {{x}})"
        return self._add(text, np.where(mask, -np.inf, self.y), lambda g: g * ~mask)

    def residual(self, branch):
        x, start = self.y, len(self._lines)
        branch(self)
        backs, self._backs = self._backs[start:], self._backs[:start]
        self._backs += [lambda g: g] * len(backs)
        return self._add(f"Add({{x}}, v{start})", self.y + x, lambda g: g + _back(backs, g))

    def model(self):
        sizes, last = ", ".join(map(str, self.x.shape[1:])), len(self._lines)
        numbers = {"zero": 0, "six": 6, "lowest": -np.inf}
        text = f"g (float[n, {sizes}] v0) => (float[] v{last}) {{ {' '.join(self._lines)} }}"
        return parse(text, **self.weights, **{n: np.float32(v) for n, v in numbers.items()})

    def gradients_for(self, cotangent):
        _back(self._backs, cotangent.astype(float))
        return self.gradients


def _back(backs, g):
    for back in reversed(backs):
        g = back(g)
    return g


SAME = {"pads": (1, 1, 1, 1)}
POINT = {"kernel": (1, 1)}
HALVE = {"kernel": (2, 2), "strides": (2, 2)}


def small_integers(seed):
    """Sums of these are exact, and many tie or fall on a kink."""
    rng = np.random.default_rng(seed)

    def draw(shape):
        return rng.choice([-1, 1], shape) * (
            rng.random(shape) < 6 / np.prod(shape[1:], initial=8) ** 0.7
        )

    return draw


def net_on(*shape, seed=0):
    x = np.random.default_rng(seed).integers(-2, 3, shape).astype(np.float32)
    return Net(x, small_integers(seed))


def inverted(net):
    width = net.y.shape[1]
    net.conv(32, **POINT).relu6().conv(32, group=32, **SAME).relu6().conv(width, **POINT)


def random_layer(net, rng):
    width, other = net.y.shape[1], int(rng.choice([5, 16, 48, 128]))
    window = {
        "kernel": tuple(rng.integers(1, 4, 2).tolist()),
        "strides": tuple(rng.integers(1, 3, 2).tolist()),
        "pads": tuple(rng.integers(0, 3, 4).tolist()),
    }
    layers = [
        net.relu,
        net.relu6,
        net.scale_channels,
        lambda: net.conv(other, **POINT),
        lambda: net.conv(other, **SAME),
        lambda: net.residual(inverted),
        lambda: net.residual(lambda same: same.conv(width, **SAME).relu()),
    ]
    if min(net.y.shape[2:]) > 4:
        layers += [
            lambda: net.conv(other, **window),
            lambda: net.conv(width, group=width, **window),
            lambda: net.conv_transpose(other, **window),
            lambda: net.max_pool(**HALVE),
            lambda: net.max_pool(strides=(2, 2), **SAME),
        ]
    layers[rng.integers(len(layers))]()


def random_net(seed):
    rng = np.random.default_rng(seed)
    net = net_on(2, 3, 9, 8, seed=seed).conv(int(rng.choice([16, 128])), **SAME)
    for _ in range(4):
        random_layer(net, rng)
    return net
