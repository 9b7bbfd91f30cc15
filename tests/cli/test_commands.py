"""The commands, as a user runs them."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from onnxgrad.graph import traits
from onnxgrad.rulekit import RuleSet

from ..models import (
    classification,
    initializers,
    language_model,
    mlp,
    noisy_mlp,
    regression,
    tokens,
)
from ..support import floats, normal, parse, run

ROOT = Path(__file__).parents[2]


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(model, **data):
        onnx.save(model, "model.onnx")
        np.savez("data.npz", **data)
        return "model.onnx"

    return write


def test_help_imports_nothing_heavy_and_is_the_same_from_the_launcher():
    probe = "import sys, onnxgrad.cli; print({'numpy', 'onnx', 'onnxruntime'} & set(sys.modules))"
    runs = [["-c", probe], ["-m", "onnxgrad", "--help"], [ROOT / "cli.py", "--help"]]
    heavy, module, launcher = (
        subprocess.check_output([sys.executable, *r], text=True) for r in runs
    )
    assert heavy == "set()\n"
    assert "inspect" in module == launcher


def test_demo(tmp_path, cli):
    outcome = cli("demo", "-o", tmp_path)
    assert float(re.search(r"accuracy: ([\d.]+)%", outcome.out)[1]) >= 95
    held_out = np.load(tmp_path / "test.npz")
    logits = run(tmp_path / "trained.onnx", x=held_out["x"].astype("f"))["logits"]
    assert (logits.argmax(1) == held_out["target"]).mean() >= 0.95


def test_grad_in_both_modes(cli, saved):
    model = saved(parse("g (float[n] x) => (float[n] y) { y = Mul(x, x) }"))
    assert "'x_grad'" in cli("grad", model, "-o", "back.onnx", "--loss", "mse").out
    assert run("back.onnx", x=floats(3), target=floats(8))["x_grad"] == 12
    cli("grad", model, "-o", "forth.onnx", "--forward-mode")
    assert run("forth.onnx", x=floats(3), x_tangent=floats(2))["y_tangent"] == 12
    cli("grad", model, "-o", "no/where.onnx").assert_refused("folder no does not exist")


def test_train_with_a_head_adapters_a_plot_and_a_profile(cli, saved):
    model = saved(language_model(), **tokens() | {"target": [0, 1, 1, 0]})
    flags = "--loss cross_entropy --head 2 --head-on h --lora *.query.* --plot loss.png --profile --lr 0.1"
    outcome = cli("train", model, "--data", "data.npz", "-o", "out.onnx", *flags.split())
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", outcome.out)]
    assert len(losses) == 3 and losses[-1] < losses[0]
    assert re.search(r"MatMul +\d+ +\d", outcome.out)
    assert "head.weight" in initializers("out.onnx")
    assert Path("loss.png").exists()


def test_export_and_apply(cli, saved):
    model = saved(mlp())
    assert (
        cli(
            "export", model, "--loss", "mse", "-o", "folder", "--optimizer", "sgd", "--freeze", "b*"
        ).status
        == 0
    )
    manifest = json.loads(Path("folder/manifest.json").read_text())
    assert (manifest["format"], manifest["batch"], manifest["loss"]) == (1, ["x", "target"], "loss")
    assert list(manifest["state"]) == ["w1", "w2", "step"]
    assert cli("apply", model, "folder/state.safetensors", "-o", "same.onnx").status == 0
    assert onnx.load("same.onnx") == mlp()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data pickled.npz", "pickled Python objects"),
        ("--data model.onnx", "not a whole .npz"),
        ("--data absent.npz", "No such file"),
        ("--optimizer lion", "unknown optimizer"),
        ("--provider tpu", "unknown provider"),
        ("--lr 1e30 --optimizer sgd --loss mse --data values.npz", "non-finite value at step 2"),
        ("-o data.npz", "one of the input files"),
        ("--checkpoint out.onnx", "must be different files"),
        ("--plot loss.gif", "name a .png"),
    ],
)
def test_train_refuses(cli, saved, flags, message):
    model = saved(mlp(), **classification())
    np.savez("pickled.npz", x=np.array([[1], [1, 2]], object), target=[0, 1])
    np.savez("values.npz", **regression())
    arguments = ["--data", "data.npz", "--loss", "cross_entropy", "-o", "out.onnx", *flags.split()]
    cli("train", model, *arguments).assert_refused(message)
    assert not Path("out.onnx").exists()


def test_inspect(cli, saved):
    report = json.loads(cli("inspect", saved(language_model()), "--json").out)
    assert report["inputs"][0] == {"name": "ids", "dtype": "int64", "shape": ["n", "t"]}
    assert [(w["alias"], w["tied_to"]) for w in report["weights"]][2] == ("lm_head.weight", "table")
    assert report["parameters"] == 28 + 16 + 4
    text = cli("inspect", saved(noisy_mlp())).out
    assert re.search(r"mean +\[6\] +a running statistic", text)
    assert "onnxgrad train model.onnx" in text


def test_inspect_lists_blockers_and_cuda_fallbacks_with_names_as_text(cli, saved):
    model = parse("g (float[2] x) => (float[2] y) { a = my.Foo(x) y = Atan(a) }", domains={"my": 1})
    model.graph.node[0].name = "[bold]é/<b>[/x]\x1b[2J"
    assert "my.Foo  [bold]é/<b>[/x]\\x1b[2J  there is no" in cli("inspect", saved(model)).out
    model.graph.node[0].domain, model.graph.node[0].op_type = "", "Sin"
    assert re.search("Atan +no CUDA kernel", cli("inspect", saved(model), "--cuda").out)


@pytest.mark.parametrize(
    ("node", "listed"),
    [
        ("Celu(x)", "Celu +no CUDA kernel"),
        ('ConvTranspose<auto_pad="SAME_UPPER", strides=[2]>(x, w)', "ConvTranspose +SAME padding"),
        ("ConvTranspose<pads=[0, 1]>(x, w)", "ConvTranspose +asymmetric pads"),
    ],
)
def test_inspect_lists_operators_that_cuda_leaves_in_some_forms(cli, saved, node, listed):
    model = parse(f"g (float[n, 2, 4] x) => (float[] y) {{ y = {node} }}", w=normal(2, 2, 3))
    assert re.search(listed, cli("inspect", saved(model), "--cuda").out)


def test_check_passes_a_sound_model(cli, saved, provider):
    outcome = cli("check", saved(language_model()), "--provider", provider)
    assert outcome.status == 0
    assert "outputs: unchanged" in outcome.out and "ok: 4 of 4" in outcome.out


@pytest.mark.parametrize(
    ("nodes", "verdict"),
    [
        ("y = Relu(x)", "kink"),
        ("both = Concat<axis=0>(x, x) e = Exp(both) y = ReduceMax(e)", "tie"),
    ],
)
def test_check_tells_kinks_and_ties_from_faults(cli, saved, nodes, verdict):
    model = saved(parse(f"g (float[3] x) => (float[] y) {{ {nodes} }}"), x=floats(0, 0, 1))
    outcome = cli("check", model, "--data", "data.npz", "--ties", "all")
    assert outcome.status == 0
    assert f"{verdict}: 1 of 1" in outcome.out


@pytest.mark.parametrize(
    ("register", "complaint"),
    [
        (
            lambda rules: rules.vjp("Tanh")(lambda op, g, y, x: g * (1 - y * y) * 1.1),
            "WRONG: 3 of 5",
        ),
        (lambda rules: rules.zero("Tanh"), "WRONG: 3 of 5"),
        (lambda rules: rules.decomposition("Tanh")(lambda op, x: op.Sigmoid(x)), "CHANGED"),
    ],
)
def test_check_catches_a_faulty_rule(cli, saved, monkeypatch, register, complaint):
    rules = RuleSet()
    register(rules)
    monkeypatch.setattr(traits, "registered_packs", [rules])
    outcome = cli("check", saved(mlp()))
    assert outcome.status == 1
    assert complaint in outcome.out
