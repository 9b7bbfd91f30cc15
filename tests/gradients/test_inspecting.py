"""What `inspect` folds, and the inner values that it lists."""

import itertools
import json
import re

import onnx
import pytest

import onnxgrad
from onnxgrad.cli.folded_rows import folded

from ..support import normal, parse
from ..tasks.chat.decoders import genai_folder


@pytest.fixture
def inspect(cli, tmp_path):
    def call(model, *flags):
        onnx.save(model, tmp_path / "model.onnx")
        return cli("inspect", tmp_path / "model.onnx", *flags).out

    return call


def stack(widths):
    nodes = " ".join(
        f'p{i} = MatMul(h{i}, "onnx::MatMul_{7 * i}") h{i + 1} = Add(p{i}, "layers.{i}.bias")'
        for i in range(len(widths) - 1)
    )
    weights = {}
    for i, (rows, columns) in enumerate(itertools.pairwise(widths)):
        weights[f"onnx::MatMul_{7 * i}"] = normal(rows, columns, seed=i)
        weights[f"layers.{i}.bias"] = normal(columns, seed=i)
    header = f"(float[n, {widths[0]}] h0) => (float[n, {widths[-1]}] h{len(widths) - 1})"
    return parse(f"g {header} {{ {nodes} }}", **weights)


def test_repeated_blocks_are_folded_where_they_are_alike(inspect):
    model = stack([4] * 31 + [2])
    text = inspect(model)
    assert len(text.splitlines()) <= 24 and "--all" in text
    assert re.search(r"layers\.\{0\.\.29\}\.weight +\[4, 4\]", text)
    assert re.search(r"layers\.30\.weight +\[4, 2\]", text)
    whole = inspect(model, "--all")
    assert whole.count("layers.") == 62 and "stored as onnx::MatMul_14" in whole
    assert "{" not in whole + inspect(stack([4] * 4))
    report = json.loads(inspect(model, "--json"))
    assert len(report["weights"]) == 62 and "values" not in report


def test_blocks_that_all_differ_are_cut_and_counted(inspect):
    text = inspect(stack(range(2, 23)))
    assert text.count("layers.") == 24 and "and 16 more" in text


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("a0 a1 a2 a4 b", "a{0..2,4} b"),
        ("s1.0 s1.1 s2.0 s2.1 s3.0", "s{1..3}.0 s{1,2}.1"),
        ("s1.0 s1.1 s2.0 s2.1", "s{1,2}.{0,1}"),
        ("w3 w6 w9 w12 w15", "w{3,6,...,15}"),
        ("w08 w09 w10 w8", "w0{8,9} w{8,10}"),
    ],
)
def test_a_folded_name_stands_only_for_names_that_exist(names, expected):
    folds = folded(names.split(), [None] * len(names.split()))
    assert [fold.name for fold in folds] == expected.split()
    assert sum(len(fold.rows) for fold in folds) == len(names.split())


def test_each_listed_value_can_be_named_as_the_list_says(inspect):
    model = parse(
        """g (float[n, t, 4] x, bool flag) => (float[] y) {
            sizes = Constant<value_ints=[-1, 4]>() flat = Reshape(x, sizes)
            step = Constant<value_float=0.1>() q = QuantizeLinear(flat, step)
            back = DequantizeLinear(q, step) best = ArgMax(x)
            y = If(flag) <
                then_branch = a () => (float[] inside) { inside = Sin(back) },
                else_branch = b () => (float[] other) { other = Neg(back) }>
        }"""
    )
    values = {v["name"]: v for v in json.loads(inspect(model, "--values", "--json"))["values"]}
    assert list(values) == ["flat", "q", "back", "y", "inside", "other"]
    assert (values["q"]["dtype"], values["q"]["shape"]) == ("uint8", ["n*t", 4])
    assert [n for n, v in values.items() if not v["only_stop_gradient"]] == ["flat", "back", "y"]
    for name, value in values.items():
        both = {} if value["only_stop_gradient"] else {"of": name, "wrt": name}
        onnxgrad.add_gradients(model, **{"wrt": "back", "stop_gradient": name, **both})
    model.graph.node[1].output[0] = model.graph.node[3].input[0] = "[b]\x1b[2J"
    text = inspect(model, "--values")
    assert re.search(r"\[b\]\\x1b\[2J +Reshape +float32 +\[n\*t, 4\]\n", text)
    assert re.search(r"inside +Sin .* only for --stop-gradient", text)


def test_a_folder_lists_its_weights_and_values_when_asked(cli, tmp_path):
    folder = genai_folder(tmp_path / "model")
    text = cli("inspect", folder, "--all", "--values").out
    assert re.search("Trained by default.*Inner values:.*GroupQueryAttention.*Next:", text, re.S)
