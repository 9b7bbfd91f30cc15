"""What a formula made stays frozen, and what was learned or freshly drawn trains."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxgrad import Trainer
from onnxgrad.graph.stored import Stored
from onnxgrad.model.weights.formulas import formula_of

from ...support import normal, parse
from .exports import exported


def fourier(size, window=1.0):
    angles = 2 * np.pi * np.arange(size // 2 + 1)[:, None] * np.arange(size) / size
    return np.concatenate([np.cos(angles), -np.sin(angles)]) * window


def mel(bands, bins):
    edges = 7 * (np.geomspace(1, 1 + bins / 7, bands + 2) - 1)
    return np.array([np.interp(range(bins), edges[k : k + 3], [0, 1, 0]) for k in range(bands)])


def constant_q():
    lengths = (250 * 2 ** (-np.arange(24) / 24)).astype(int)
    rows = (np.hanning(n) * np.cos(2 * np.pi * 17 * np.arange(n) / n) / n for n in lengths)
    return np.array([np.pad(row, ((256 - len(row)) // 2, (257 - len(row)) // 2)) for row in rows])


def sines(places, width, interleaved=False):
    angles = np.arange(places)[:, None] / 1e4 ** (np.arange(width // 2) / (width // 2))
    return np.stack([np.sin(angles), np.cos(angles)], 1 + interleaved).reshape(places, width)


def priors():
    cells = [(x, y, n) for n in (10, 5) for y in range(n) for x in range(n)]
    return np.array(
        [[(x + 0.5) / n, (y + 0.5) / n, s / n, s / n] for x, y, n in cells for s in (1, 1.3)]
    )


def resampler(phases, width):
    t = np.arange(-width, width + 2) - np.arange(phases)[:, None] / phases
    return np.sinc(0.9 * t) * np.cos(np.pi * np.clip(t / width, -1, 1) / 2) ** 2


DAUBECHIES = (np.array([1, 3, 3, 1]) + np.array([1, 1, -1, -1]) * 3**0.5) / 32**0.5
SIDE = np.arange(6)
FORMULAS = {
    "resampler": resampler(3, 6),
    "wavelet": np.array([DAUBECHIES, DAUBECHIES[::-1] * [1, -1, 1, -1]]),
    "ramp": np.arange(16.0),
    "centres": np.linspace(-1, 1, 50),
    "grid": np.stack(np.meshgrid(SIDE, SIDE)).reshape(2, 36) / 5,
    "priors": priors(),
    "hann": np.hanning(401)[:400],
    "povey": np.hanning(400) ** 0.85,
    "kaiser": np.kaiser(12, 6),
    "fourier": fourier(64),
    "windowed fourier": fourier(400, np.blackman(400)),
    "short fourier": fourier(20, np.hanning(21)[:20]),
    "dct": np.cos(np.pi / 40 * (np.arange(40)[:, None] + 0.5) * np.arange(13)),
    "mel": mel(40, 257).T,
    "constant q": constant_q(),
    "sines": sines(512, 64),
    "interleaved sines": sines(10, 16, interleaved=True),
    "padded sines": sines(200, 32) * (np.arange(200) != 1)[:, None],
    "sines of two axes": np.hstack([sines(6, 8).repeat(6, 0), np.tile(sines(6, 8), (6, 1))]),
    "frequencies": 1e4 ** -np.linspace(0, 1, 32),
    "blur": np.tile(np.outer([1, 2, 1], [1, 2, 1]) / 16, (8, 1, 1, 1)),
    "sobel": np.outer([1, 2, 1], [1, 0, -1]),
}
DRAWN = normal(32, 48)
LEARNED = {
    "zeros": np.zeros((8, 8)),
    "layer scale": np.full(64, 1e-6),
    "identity": np.eye(16),
    "scaled identity": np.eye(16) * 0.1,
    "identity kernel": np.pad(np.eye(8)[..., None, None], [(0, 0), (0, 0), (1, 1), (1, 1)]) / 2,
    "orthogonal": np.linalg.qr(DRAWN.T)[0],
    "low rank": DRAWN[:, :1] @ DRAWN[:1],
    "pruned": DRAWN * (abs(DRAWN) > 1.8),
    "ternary": np.sign(DRAWN) * (abs(DRAWN) > 1) * 0.03,
    "dequantized": np.rint(DRAWN * 3) / 3,
    "inflated": np.repeat(DRAWN[:, None], 5, 1),
    "tiled": np.tile(DRAWN[0, :8], 8),
    "identity after one step of Adam": np.eye(9)[[4] * 6] + 1e-3 * np.sign(normal(6, 9)),
    "barely trained gain": 1 + DRAWN[0] * 1e-5,
    "gain with an outlier": np.append(1 + DRAWN[0] * 1e-3, 20),
    "sorted": np.sort(DRAWN[0]),
    "trained on from fourier": fourier(64) + normal(66, 64) * 3e-3,
    "trained on from a ramp": np.linspace(0, 1, 48) + DRAWN[0] * 3e-3,
    "trained on from sines": sines(32, 48) + DRAWN * 1e-2,
    "trained on from mel": mel(32, 48) + DRAWN * 1e-3,
    "half fourier": np.concatenate([fourier(48)[:32], DRAWN]),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("name", FORMULAS)
def test_a_formula_shows_in_its_values(name, dtype):
    assert formula_of(Stored.of(FORMULAS[name].astype(dtype)))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("name", LEARNED)
def test_a_learned_or_fresh_tensor_shows_none(name, dtype):
    assert formula_of(Stored.of(LEARNED[name].astype(dtype))) is None


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    shape=st.lists(st.integers(1, 20), min_size=1, max_size=3),
    seed=st.integers(0, 999),
    mean=st.sampled_from([0, 1]),
    spread=st.sampled_from([1, 0.02, 1e-3]),
    dtype=st.sampled_from([np.float32, np.float16]),
)
def test_noise_never_does(shape, seed, mean, spread, dtype):
    assert formula_of(Stored.of((mean + spread * normal(*shape, seed=seed)).astype(dtype))) is None


def test_a_detectors_decoding_stays_frozen_whatever_it_is_called():
    model = parse(
        """g (float[1, 3, 4, 4] x) => (float[1, 2, 16] y) {
            c = Conv(x, w, b) r = Reshape(c, bins) p = Softmax<axis=1>(r) d = Conv(p, "dfl.weight", none)
            s = Reshape(d, sides) at = Add(s, anchors) y = Mul(at, strides) }""",
        w=normal(32, 3, 1, 1),
        b=np.linspace(-1, 1, 32, dtype=np.float32),  # a bias may start from a formula
        none=np.zeros(1, np.float32),
        bins=[1, 16, 2, 16],
        sides=[1, 2, 16],
        anchors=np.float32(np.mgrid[:4, :4].reshape(1, 2, 16) + 0.5),
        strides=np.float32([[8] * 12 + [16] * 4]),
        **{"dfl.weight": np.arange(16, dtype=np.float32).reshape(1, 16, 1, 1)},
    )
    assert list(Trainer(model, "mse").weight_shapes) == ["w", "b"]
    assert "dfl.weight" in Trainer(model, "mse", train=["*", "dfl.weight"]).weight_shapes


@pytest.mark.parametrize("name, folded", [("table", None), ("linear", {"linear": ["table"]})])
def test_a_recorded_parameter_that_starts_as_a_ramp_trains(name, folded):
    text = f"g (float[n, 8, 4] x) => (float[n, 8, 4] y) {{ y = Add(x, {name}) }}"
    ramps = np.arange(8, dtype="f")[:, None] * normal(4)
    assert formula_of(Stored.of(ramps))
    model = exported(text, {"table": "PARAMETER"}, folded=folded, **{name: ramps})
    assert list(Trainer(model, "mse").weight_shapes) == [name]


def test_an_upsampling_layer_that_starts_as_bilinear_trains():
    text = """g (float[n, 1, 4, 4] x) => (float[n, 1, 10, 10] y) {
        y = ConvTranspose<strides=[2, 2]>(x, "up.weight") }"""
    kernel = np.outer(*[[0.25, 0.75, 0.75, 0.25]] * 2).astype("f")[None, None]
    assert formula_of(Stored.of(kernel))
    assert list(Trainer(parse(text, **{"up.weight": kernel}), "mse").weight_shapes) == ["up.weight"]


def test_a_row_that_was_looked_up_for_every_position_trains_as_one():
    text = "g (float[n, 8, 4] x) => (float[n, 8, 4] y) { y = Add(x, embedding) }"
    rows = np.tile(normal(4), (1, 8, 1))
    model = exported(text, {"table": "PARAMETER"}, folded={"embedding": ["table"]}, embedding=rows)
    assert Trainer(model, "mse").weight_shapes == {"embedding": (1, 1, 4)}
