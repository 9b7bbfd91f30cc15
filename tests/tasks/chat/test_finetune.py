"""From lines of text to a tuned folder."""

import json

import numpy as np
import pytest

from onnxgrad import DataError, Notice
from onnxgrad.data.sequences import Sequences
from onnxgrad.engine.stepper import Stepper
from onnxgrad.model.language.layouts import Config
from onnxgrad.tasks.chat.examples import LineReader
from onnxgrad.tasks.chat.tokenizer import Tokenizer

from ...engine.test_distributed import MPIEXEC, on_two_ranks
from .decoders import IGNORED, Plain, add_tokenizer, genai_folder, optimum_folder

TEMPLATE = (
    "<s>{% for m in messages %}{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
# Only the last turn keeps what comes before a question mark, as Qwen3 keeps only its last reasoning.
FORGETFUL = TEMPLATE.replace(
    "m.content", "m.content if loop.last or m.role == 'user' else m.content.split('? ')[-1]"
)
FACTS = {"sky": "blue", "fox": "red", "emu": "brown"}


def chat(*turns):
    roles = ["user", "assistant"] * len(turns)
    return {"messages": [{"role": r, "content": t} for r, t in zip(roles, turns, strict=False)]}


def write(path, lines):
    path.write_text("".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines), "utf-8")
    return path


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return add_tokenizer(genai_folder(tmp_path_factory.mktemp("lm") / "model", int4=True), TEMPLATE)


@pytest.fixture
def tokenizer(folder):
    return Tokenizer(folder)


@pytest.fixture
def facts(tmp_path):
    return write(tmp_path / "chat.jsonl", [chat(*fact) for fact in FACTS.items()] * 4)


def shown(tokenizer, path, longest=64):
    """Each example as text, with what is learnt in capitals."""
    return [
        "".join(
            word if label == IGNORED else word.upper()
            for word, label in zip(
                map(tokenizer.name_of, each["input_ids"].tolist()), each["labels"], strict=True
            )
        )
        for group in LineReader(tokenizer, Config(), longest).read(path).by_record
        for each in group
    ]


def test_the_loss_is_on_answers_and_their_ends(tmp_path, tokenizer):
    unweighted = chat("a", "b", "c", "d")
    unweighted["messages"][1]["weight"] = 0
    question, answer = chat("hi", "yo")["messages"]
    lines = [
        chat("hi", "é", "so?", "no", "bye"),
        unweighted,
        {"prompt": [question], "completion": [answer]},
        {"prompt": "up ", "completion": "down", "text": None},
        {"text": "<s>all</s>"},
    ]
    with pytest.warns(Notice, match="without the chat template"):
        assert shown(tokenizer, write(tmp_path / "data", lines)) == [
            "<s>u:hi</s>a:É</S>u:so?</s>a:NO</S>",
            "<s>u:a</s>a:b</s>u:c</s>a:D</S>",
            "<s>u:hi</s>a:YO</S>",
            "<s>up DOWN</S>",
            "<S>ALL</S>",
        ]


def test_a_turn_is_learnt_after_the_text_that_the_model_would_be_given(tmp_path, tokenizer):
    tokenizer.pretrained.chat_template = FORGETFUL
    assert shown(tokenizer, write(tmp_path / "data", [chat("a", "hm? b", "c", "d")])) == [
        "<s>u:a</s>a:HM? B</S>",
        "<s>u:a</s>a:b</s>u:c</s>a:D</S>",
    ]


def test_a_file_as_windows_saves_it_reads_as_a_clean_one(tmp_path, tokenizer, facts):
    saved = tmp_path / "windows.jsonl"
    saved.write_bytes(b"\xef\xbb\xbf" + facts.read_bytes().replace(b"\n", b"\r\n \r\n").rstrip())
    assert shown(tokenizer, saved) == shown(tokenizer, facts)


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        (b'{"text": "cut', "is not JSON"),
        (b'{"text": "caf\xe9"}', "is not UTF-8"),
        (b'{"text": "\\ud83d"}', "is not UTF-8"),
        (b'["text"]', "one JSON object"),
        (b'{"text": "a", "text": "b"}', "twice"),
        (b'{"text": 3}', "must be text"),
        (b'{"prompt": "a"}', "but has 'prompt'"),
        (b'{"text": "a", "prompt": "b", "completion": "c"}', "needs either"),
        (b'{"messages": "hi"}', "must be a list"),
        (b'{"messages": [{"role": "gpt", "content": "a"}]}', "not 'gpt'"),
        (b'{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "must be text"),
        (b'{"messages": [{"role": "assistant", "tool_calls": [{"name": "f"}]}]}', "leaves out"),
        (b'{"messages": [{"role": "assistant", "tool_calls": "f()"}]}', "a list of objects"),
        (b'{"messages": [{"role": "user", "content": "a", "weight": 1}]}', "cannot be 1"),
        pytest.param(b"[" * 200_000, "nested too deeply", id="deep"),
    ],
)
def test_a_broken_line_is_named_by_its_number(tmp_path, tokenizer, line, complaint):
    (tmp_path / "data").write_bytes(b'{"text": "fine"}\n\n' + line)
    with pytest.raises(DataError, match=f"line 3.*{complaint}"):
        shown(tokenizer, tmp_path / "data")


def test_batches_hold_each_example_once_and_need_little_padding():
    lengths = np.random.default_rng(0).integers(1, 100, 250)
    data = Sequences([{"x": np.full(n, i)} for i, n in enumerate(lengths)], {"x": -1}, 0)
    first, second = (
        [data.batch(group)["x"] for group in data.groups(np.arange(250), 8, [0, e])] for e in (0, 1)
    )
    assert sorted(np.concatenate([x[:, 0] for x in first])) == list(range(250))
    assert sum(x.size for x in first) < 1.1 * lengths.sum()
    assert {frozenset(x[:, 0]) for x in first} != {frozenset(x[:, 0]) for x in second}


def test_one_command_teaches_an_int4_decoder(tmp_path, cli, folder, tokenizer, facts):
    flags = "--epochs 30 --lr 0.02 --decay linear".split()
    result = cli(
        "finetune", folder, "--data", facts, "--validation", facts, "-o", tmp_path / "tuned", *flags
    )
    assert result.status == 0 and "val_loss" in result.out
    assert not (tmp_path / "tuned.checkpoint").exists()
    assert {p.name for p in folder.iterdir()} == {p.name for p in (tmp_path / "tuned").iterdir()}
    tokenizer = tokenizer.pretrained
    for question, answer in FACTS.items():
        prompt = tokenizer(f"u:{question}</s>a:")["input_ids"]
        assert tokenizer.decode(Plain(tmp_path / "tuned").greedy(prompt, 9)) == f"{answer}</s>"


def test_one_command_teaches_an_encoder_and_a_decoder(tmp_path, cli):
    folder = add_tokenizer(optimum_folder(tmp_path / "model"), None)
    data = write(tmp_path / "data", [{"prompt": q, "completion": a} for q, a in FACTS.items()])
    flags = "--epochs 60 --lr 0.02 --no-lora".split()
    assert cli("finetune", folder, "--data", data, "-o", tmp_path / "tuned", *flags).status == 0
    tokenizer = Tokenizer(folder).pretrained
    for question, answer in FACTS.items():
        found = Plain(tmp_path / "tuned").greedy(tokenizer(question)["input_ids"], 9)
        assert tokenizer.decode(found) == f"{answer}</s>"


def test_what_is_cut_left_out_or_unused_is_said(tmp_path, cli, folder, monkeypatch):
    lines = [
        chat("a", "b") | {"id": 1},
        chat("no answer"),
        chat("a" * 30, "b"),
        chat("a", "b" * 30),
    ]
    data = write(tmp_path / "data", lines + [chat("c", "d")] * 200)
    result = cli(
        "finetune",
        folder,
        "--data",
        data,
        "-o",
        tmp_path / "tuned",
        "--max-length",
        16,
        "--epochs",
        1,
    )
    assert f"1 example cut to 16 tokens (see --max-length), first {data}, line 4" in result.out
    assert "2 examples left out" in result.out and "does not use: 'id'" in result.err
    assert "holding out 10 examples" in result.out and "val_loss" in result.out


def test_a_stopped_run_resumes_to_the_same_weights(
    tmp_path, cli, folder, facts, monkeypatch, ctrl_c
):
    command = ["finetune", folder, "--data", facts, "--batch-size", 5, "-o"]
    assert cli(*command, tmp_path / "straight").status == 0
    take = Stepper.take

    def stop_at_the_fifth(self, batch):
        if self.state.batches == 4:
            ctrl_c()
        return take(self, batch)

    monkeypatch.setattr(Stepper, "take", stop_at_the_fifth)
    assert "same command to resume" in cli(*command, tmp_path / "resumed").err
    assert "resuming" in cli(*command, tmp_path / "resumed").out
    straight, resumed = (
        [path.read_bytes() for path in sorted((tmp_path / n).glob("model.*"))]
        for n in ("straight", "resumed")
    )
    assert straight == resumed


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["-o", "{model}"], "one of the input files"),
        (["-o", "{data}"], "a folder is needed"),
        (["--checkpoint", "{model}/model.onnx.data"], "one of the input files"),
        (["--max-length", "65"], "at most 64"),
        (["--no-lora", "--lora", "wq"], "either --lora or --no-lora"),
        (["--no-lora", "--lora-rank", "4"], "no effect with --no-lora"),
        (["--target-language", "fra_Latn"], "takes no language tags"),
        (["--hold-out", "1"], "leaves none"),
        (["--tokenizer", "{data}"], "holds no tokenizer"),
    ],
)
def test_a_mistake_is_refused_before_training(tmp_path, cli, folder, facts, flags, complaint):
    flags = [flag.format(model=folder, data=facts) for flag in flags]
    result = cli("finetune", folder, "--data", facts, "-o", tmp_path / "tuned", *flags)
    assert result.status == 2 and complaint in result.err and "epoch" not in result.out


@pytest.mark.skipif(not MPIEXEC, reason="no mpiexec")
def test_two_ranks_count_by_token(tmp_path, cli, folder):
    data = write(tmp_path / "data", [chat("a", "b" * n) for n in (1, 20, 3, 9, 2)])
    command = [
        "finetune",
        folder,
        "--data",
        data,
        *"--optimizer sgd --lr 0.3 --batch-size 4 -o".split(),
    ]
    assert cli(*command, tmp_path / "one").status == 0
    result = on_two_ranks("-m", "onnxgrad", *command, tmp_path / "two", "--distributed")
    assert result.returncode == 0 and "add no speed" not in result.stderr, result.stderr
    one, two, before = (
        Plain(path).logits([4, 5, 6]) for path in (tmp_path / "one", tmp_path / "two", folder)
    )
    assert np.abs(one - two).max() < 1e-4 < 0.1 < np.abs(one - before).max()


def test_the_bar_shows_tokens_per_second(folder, capsys, monkeypatch):
    from onnxgrad import LoRA, Trainer

    from .decoders import padded_batch

    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    Trainer(folder, "next_token", lora=LoRA("all-linear")).fit(
        [padded_batch()] * 3, 1, progress=True
    )
    assert "tokens/s" in capsys.readouterr().err


def test_inspect_names_what_a_folder_holds(tmp_path, cli, folder):
    out = cli("inspect", folder).out
    for text in (
        "llama decoder from onnxruntime-genai",
        "2 caches",
        "6 layers, 6 quantized",
        "finetune",
    ):
        assert text in out
    assert len(out.splitlines()) <= 24
    found = json.loads(cli("inspect", optimum_folder(tmp_path / "model"), "--json").out)["language"]
    assert (found["encoder"], found["filled_in"]) == ("encoder_model.onnx", ["use_cache_branch"])


def test_a_token_that_the_model_lacks_is_named_by_its_line(tmp_path, tokenizer):
    with pytest.raises(DataError, match="line 2 gives the token 29"):
        data = write(tmp_path / "data", [{"text": "a"}, {"text": "z"}])
        LineReader(tokenizer, Config(vocabulary=20), 9).read(data)


def test_a_tuned_folder_is_tuned_again_with_as_many_adapters(tmp_path, cli, folder, facts):
    more = "--adapter", tmp_path / "task.onnx_adapter", "--adapter-base", tmp_path / "base"
    assert "12 weights" in cli("finetune", folder, "--data", facts, "-o", tmp_path / "a", *more).out
    assert (
        "12 weights" in cli("finetune", tmp_path / "a", "--data", facts, "-o", tmp_path / "b").out
    )
    assert (tmp_path / "task.onnx_adapter").exists()
    assert np.array_equal(Plain(tmp_path / "base").logits([4, 5]), Plain(folder).logits([4, 5]))
    result = cli("finetune", folder, "--data", facts, "-o", tmp_path / "c", "--no-lora")
    assert "only through LoRA" in result.err
