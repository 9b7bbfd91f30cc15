"""Leaving positions out changes no loss and no gradient, and is done only where that is proved."""

import numpy as np
import pytest

from onnxgrad import SGD, LoRA, NonFiniteError, Trainer, losses

from ..support import assert_close, normal, parse, run, run_folder
from ..tasks.chat.decoders import genai_folder, padded_batch

WIDTH, LOWEST = 8, -3.4e38
BIASES = {
    "lowest": f"off = Sub(one, m4) low = Constant <value_float = {LOWEST}> () bias = Mul(off, low)",
    "bert": "off = Sub(one, m4) low = Constant <value_float = -1e4> () bias = Mul(off, low)",
    "billion": "off = Sub(one, m4) low = Constant <value_float = -1e9> () bias = Mul(off, low)",
    "mild": "off = Sub(one, m4) low = Constant <value_float = -3.0> () bias = Mul(off, low)",
    "none": "bias = Sub(m4, m4)",
    "causal": "bias = Identity(causal)",
    "window": "bias = Identity(window)",
}


def attention(name, x):
    return f"""
        {name}q0 = MatMul({x}, {name}wq) {name}q1 = Reshape({name}q0, heads) {name}q = Transpose <perm = [0, 2, 1, 3]> ({name}q1)
        {name}k0 = MatMul({x}, {name}wk) {name}k1 = Reshape({name}k0, heads) {name}k = Transpose <perm = [0, 2, 3, 1]> ({name}k1)
        {name}v0 = MatMul({x}, {name}wv) {name}v1 = Reshape({name}v0, heads) {name}v = Transpose <perm = [0, 2, 1, 3]> ({name}v1)
        {name}s = MatMul({name}q, {name}k) {name}z = Add({name}s, bias) {name}p = Softmax({name}z)
        {name}d = Dropout({name}p, rate, training)
        {name}a = MatMul({name}d, {name}v) {name}b = Transpose <perm = [0, 2, 1, 3]> ({name}a) {name}c = Reshape({name}b, joined)
        {name}r = Add({name}c, {x}) {name}n = LayerNormalization({name}r, gain, shift)
        {name}f = Reshape({name}n, flat) {name}g = Gemm({name}f, {name}wo, shift) {name}t = Tanh({name}g)
        {name}size = Shape({x}) {name} = Reshape({name}t, {name}size)
    """


def encoder(bias="lowest", between="Identity(a)", dropout=0.0):
    names = [layer + matrix for layer in "ab" for matrix in ("wq", "wk", "wv", "wo")]
    distance = np.array([*range(16), *range(-16, 0)])
    return parse(
        f"""g (float[rows, length, {WIDTH}] x, float[rows, length] mask) => (float[rows, length, {WIDTH}] b) {{
            one = Constant <value_float = 1.0> () second = Constant <value_int = 1> ()
            rate = Constant <value_float = {dropout}> () training = Constant <value = bool {{{int(dropout > 0)}}}> ()
            heads = Constant <value_ints = [0, 0, 2, -1]> () joined = Constant <value_ints = [0, 0, -1]> ()
            flat = Constant <value_ints = [-1, {WIDTH}]> () middle = Constant <value_ints = [1, 2]> ()
            m4 = Unsqueeze(mask, middle)
            size = Shape(x) length = Gather(size, second) zero = Constant <value_int = 0> ()
            places = Range(zero, length, second) last = Constant <value_ints = [1]> () column = Unsqueeze(places, last)
            distance = Sub(column, places) causal = Gather(causal_mask, distance) window = Gather(window_mask, distance)
            {BIASES[bias]}
            {attention("a", "x")} between = {between} {attention("b", "between")}
        }}""",
        gain=1 + normal(WIDTH, seed=20) / 9,
        shift=normal(WIDTH, seed=21),
        causal_mask=np.where(distance >= 0, 0, LOWEST).astype(np.float32),
        window_mask=np.where((distance >= 0) & (distance < 2), 0, LOWEST).astype(np.float32),
        **{name: normal(WIDTH, WIDTH, seed=index) / 2 for index, name in enumerate(names)},
    )


def states(model, batch):
    return model(x=batch["x"], mask=batch["mask"])["b"]


def pooled(op, model, batch):
    return ((states(model, batch) * batch["mask"][..., None]).sum(1) ** 2).mean()


def first_token(op, model, batch):
    return (states(model, batch)[:, 0] ** 2).mean()


def labelled(op, model, batch):
    return losses.cross_entropy(states(model, batch), batch["labels"])


def everywhere(op, model, batch):
    return (states(model, batch) ** 2).mean()


def learnt_weights(op, model, batch):
    """They start as the mask, but their gradient needs every position."""
    gain = model.weights["gain"][0]
    weights = batch["mask"] + (gain - op.stop_gradient(gain))
    return ((states(model, batch) * weights[..., None]).sum(1) ** 2).mean()


def batch_of(*rows):
    """`x` is a token, `L` a token with a label, `.` padding and `?` padding with a label."""
    marks = np.array([list(row) for row in rows])
    return {
        "x": normal(*marks.shape, WIDTH, seed=30),
        "mask": np.isin(marks, ["x", "L"]).astype(np.float32),
        "labels": np.where(np.isin(marks, ["L", "?"]), 3, -100),
    }


@pytest.fixture
def kept(monkeypatch):
    """Collects how many rows each set of packed layers gets, from runs of the real step."""
    from onnxgrad.engine import bound_graph
    from onnxgrad.rows.padding import packing
    from onnxgrad.runtime.session import Binding

    picks, counts, buffers = [], [], []
    init, start, run_bound = packing.Packer.__init__, bound_graph.BoundGraph.start, Binding.run

    def noting(self, op, mask):
        init(self, op, mask)
        picks.append(self._picks)

    def with_counts(self, *arguments, **keywords):
        op = self.graph.op
        buffers[:] = [self.result(op.Size(each)) for each in picks if each.tracer is op]
        start(self, *arguments, **keywords)

    def counting(self, *arguments):
        run_bound(self, *arguments)
        counts[:] = sorted(int(buffer.read()[0]) for buffer in buffers)

    monkeypatch.setattr(packing.Packer, "__init__", noting)
    monkeypatch.setattr(bound_graph.BoundGraph, "start", with_counts)
    monkeypatch.setattr(Binding, "run", counting)
    return counts


def assert_as_without_packing(monkeypatch, make_trainer, batches):
    def trained():
        trainer = make_trainer()
        found = [trainer.step(batch) for batch in batches]
        return [*found, trainer.evaluate([batches[0]])["loss"]], trainer.weights

    with monkeypatch.context() as patch:
        patch.setattr("onnxgrad.engine.step.skip_padding", lambda *_: None)
        expected, weights = trained()
    found, own = trained()
    assert found == pytest.approx(expected, rel=2e-5)
    for name, array in weights.items():
        assert_close(own[name], array, 2e-5, name)


RIGHT = ("xxxLxL..", "xLx.....", "xxxxxxxL")


@pytest.mark.parametrize("exact_shapes", [0, 2])
@pytest.mark.parametrize(
    ("objective", "options", "rows", "counts"),
    [
        (pooled, {}, RIGHT, [17, 17]),
        (pooled, {"bias": "billion", "dropout": 0.3}, RIGHT, [17, 17]),
        (pooled, {"bias": "bert"}, RIGHT, [17, 24]),
        (pooled, {}, ("...xx", "x.x.x"), [6, 6]),  # the very first position is always kept
        (pooled, {}, ("xx...",), [2, 2]),
        (pooled, {"bias": "mild"}, RIGHT, [17, 24]),
        (first_token, {}, RIGHT, [3, 17]),
        (first_token, {}, ("xx..", "...."), [2, 6]),  # with no key, a query attends to all
        (labelled, {}, RIGHT, [5, 17]),
        (labelled, {}, ("Lx.?", "xL.."), [3, 5]),
        (labelled, {"bias": "none"}, RIGHT, [5, 24]),
        (labelled, {"bias": "causal"}, RIGHT, [5, 16]),
        (labelled, {"bias": "window"}, ("xxxxLx..", "xLx....."), [3, 10]),
        (labelled, {}, ("xx..", "xxx."), [1, 1]),
        (pooled, {"between": "CumSum <reverse = 1> (a, second)"}, RIGHT, [17, 17]),
        (pooled, {"between": "Softmax <axis = 0> (a)"}, RIGHT, [17, 17]),
        (everywhere, {}, RIGHT, [17]),  # for the last keys and values only
        (learnt_weights, {}, RIGHT, [17]),
    ],
)
def test_the_step_is_the_same(monkeypatch, kept, exact_shapes, objective, options, rows, counts):
    monkeypatch.setattr("onnxgrad.engine.stepper.MOST_SPECIALIZED", exact_shapes)
    model, batch = encoder(**options), batch_of(*rows)
    if objective is not labelled:
        del batch["labels"]

    def make_trainer():
        return Trainer(model, objective=objective, optimizer=SGD(0.05), freeze=["*_mask"])

    assert_as_without_packing(monkeypatch, make_trainer, [batch] * 2)
    assert kept == counts


@pytest.mark.parametrize("spoilt", [np.nan, np.inf])
def test_padding_that_spoils_the_files_result_is_refused(spoilt):
    batch = batch_of(*RIGHT)
    del batch["labels"]
    batch["x"][1, 6, 2] = spoilt
    assert np.isnan(run(encoder(), **batch)["b"][1, 0]).all()
    with pytest.raises(NonFiniteError, match="'x'"):
        Trainer(encoder(), objective=pooled, freeze=["*_mask"]).step(batch)


@pytest.mark.parametrize(("bias", "scale"), [("lowest", 1), ("bert", 300)])
def test_the_loss_is_that_of_the_file(bias, scale):
    """Large scores get past a mask of -10000."""
    model, batch = encoder(bias), batch_of(*RIGHT)
    batch["x"] *= scale
    del batch["labels"]
    expected = ((run(model, **batch)["b"] * batch["mask"][..., None]).sum(1) ** 2).mean()
    trainer = Trainer(model, objective=pooled, freeze=["*_mask"])
    assert trainer.step(batch) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("recompute", [False, True])
def test_fused_attention_of_an_int4_decoder(tmp_path, monkeypatch, kept, recompute):
    folder = genai_folder(tmp_path / "model", 2100, int4=True)

    def make_trainer():
        return Trainer(folder, "next_token", SGD(0.3), lora=LoRA("all-linear"), recompute=recompute)

    batches = [padded_batch((3, 5)), padded_batch((9, 4, 3), left=True), padded_batch((7, 4, 6))]
    assert_as_without_packing(monkeypatch, make_trainer, batches)
    assert kept == [12, 14]  # the labels and the first position; every token but the last


def test_an_export_leaves_padding_out_too(tmp_path):
    trainer = Trainer(genai_folder(tmp_path / "model"), "next_token", SGD(0.3))
    trainer.export(tmp_path / "step")
    assert b"NonZero" in (tmp_path / "step/train.onnx").read_bytes()
    batches = [padded_batch((3, 5)), padded_batch((9, 4, 3))]
    assert run_folder(tmp_path / "step", batches)[0] == pytest.approx(
        [*map(trainer.step, batches)], rel=1e-5
    )


def test_a_mask_that_is_broadcast_gets_a_looser_session(monkeypatch):
    monkeypatch.setattr("onnxgrad.engine.stepper.MOST_SPECIALIZED", 0)
    model, batch = encoder(), batch_of(*RIGHT)
    del batch["labels"]
    for entry, name in zip(model.graph.input, "ab", strict=True):
        entry.type.tensor_type.shape.dim[0].dim_param = name
    shared = batch | {"mask": batch["mask"][:1]}
    trainer = Trainer(model, objective=pooled, optimizer=SGD(0.0), freeze=["*_mask"])
    for each in (batch, shared, batch):
        expected = ((run(model, **each)["b"] * each["mask"][..., None]).sum(1) ** 2).mean()
        assert trainer.step(each) == pytest.approx(expected, rel=1e-5)
