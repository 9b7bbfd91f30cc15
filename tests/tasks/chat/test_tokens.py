"""The ids that train, against the tokenizers library on the folder's own tokenizer.json."""

import json
import string

import pytest
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers, processors

from onnxgrad import DataError, Notice
from onnxgrad.model.language.layouts import Config
from onnxgrad.tasks.chat.examples import LineReader
from onnxgrad.tasks.chat.tokenizer import Tokenizer
from onnxgrad.tasks.chat.translation import Languages, Tagging

from .decoders import END, IGNORED
from .test_finetune import TEMPLATE, chat, write

SPECIAL = ["<pad>", "<s>", "</s>", "<unk>", "<turn>", "<think>", "</think>"]
LETTERS = [*string.ascii_lowercase, *"0123456789 \n:,{}'\"\\▁Ġ"]
STOPS_AT_END = Config(end_tokens=(END,))


def pipeline(merges=(), unknown="<unk>", **stages):
    words = [*SPECIAL, *LETTERS, *map("".join, merges)]
    vocabulary = {word: index for index, word in enumerate(words)}
    made = tokenizers.Tokenizer(models.BPE(vocabulary, list(merges), unk_token=unknown))
    made.add_special_tokens(SPECIAL)
    for name, stage in stages.items():
        setattr(made, name, stage)
    return made


def framing(text):
    return processors.TemplateProcessing(text, special_tokens=[("<s>", 1), ("</s>", END)])


@pytest.fixture
def read(tmp_path):
    def examples(made, lines, config=STOPS_AT_END, longest=200, languages=None, **settings):
        made.save(str(tmp_path / "tokenizer.json"))
        usual = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(usual | settings))
        tokenizer = Tokenizer(tmp_path)
        tagging = None if languages is None else Tagging(tokenizer, Languages(*languages))
        return LineReader(tokenizer, config, longest, tagging).read(write(tmp_path / "data", lines))

    return examples


def rows(examples):
    """Each example's tokens, and the labels that are learnt."""
    return [
        (each["input_ids"].tolist(), [x for x in each["labels"].tolist() if x != IGNORED])
        for group in examples.by_record
        for each in group
    ]


def spelled(made, ids):
    return "".join(map(made.id_to_token, ids))


def texts(made, examples):
    return [(spelled(made, tokens), spelled(made, labels)) for tokens, labels in rows(examples)]


def pair(prompt, completion):
    return {"prompt": prompt, "completion": completion}


def test_the_named_class_does_not_replace_the_files_pipeline(read):
    made = pipeline([("1", "2")], pre_tokenizer=pre_tokenizers.Digits(individual_digits=True))
    expected = [*made.encode("a 1212").ids, END]
    made.enable_truncation(3)
    made.enable_padding(length=20)
    found = read(made, [{"text": "a 1212"}], tokenizer_class="GPT2Tokenizer")
    assert rows(found) == [(expected, expected)]


@pytest.mark.parametrize(
    ("space", "stages"),
    [
        (" ", {}),
        ("Ġ", {"pre_tokenizer": pre_tokenizers.ByteLevel(add_prefix_space=True)}),
        ("▁", {"pre_tokenizer": pre_tokenizers.Metaspace(prepend_scheme="first")}),
        (
            "▁",
            {
                "normalizer": normalizers.Sequence(
                    [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
                )
            },
        ),
    ],
)
def test_a_prompt_keeps_the_tokens_that_it_has_alone(read, space, stages):
    made = pipeline([(space, "b"), ("k", "y")], post_processor=framing("<s> $A"), **stages)
    cuts = [("sky: ", "blue"), ("sky:", " blue"), ("sk", "y: blue")]
    found = rows(read(made, [pair(*cut) for cut in cuts]))
    for (prompt, _), (tokens, labels) in zip(cuts, found, strict=True):
        assert tokens == made.encode(prompt).ids + labels
        assert spelled(made, tokens) == spelled(made, [*made.encode("sky: blue").ids, END])


def test_each_turn_follows_the_tokens_of_its_own_prompt(read):
    made, template = pipeline([(" ", "b")]), TEMPLATE.replace(":", ": ")
    found = rows(read(made, [chat("x", "be", "y", "so", "z", "no")], chat_template=template))
    first, last = "<s>u: x</s>a: ", "<s>u: x</s>a: be</s>u: y</s>a: so</s>u: z</s>a: "
    assert found == [
        (made.encode(first).ids + made.encode("be</s>").ids, made.encode("be</s>").ids),
        (made.encode(last + "no</s>").ids, made.encode("so</s>no</s>").ids),
    ]


def test_a_long_text_starts_with_the_tokens_of_the_whole(read):
    made, text = pipeline([("a", "b"), ("ab", "ab"), ("abab", "abab")]), "abababababababab " * 9000
    found = read(made, [{"text": text}], longest=50)
    assert rows(found)[0][0] == made.encode(text).ids[:50] and found.cut


@pytest.mark.parametrize("given", ['{"room": "hall"}', {"room": "hall"}])
@pytest.mark.parametrize(
    "writes",
    [
        "{{ arguments | tojson }}",
        "{{ arguments }}",
        "{{ '' + arguments }}",
        """{% for k, v in arguments.items() %}{{ '{"' + k + '": "' + v + '"}' }}{% endfor %}""",
    ],
)
def test_arguments_are_learnt_as_json_whatever_the_template_wants(read, given, writes):
    calls = (
        "{% for c in m.tool_calls %}{% set arguments = c.function.arguments %}{{ c.function.name }}"
    )
    made, template = pipeline(), TEMPLATE.replace("</s>", calls + writes + "{% endfor %}</s>")
    line = chat("light", "")
    line["messages"][1]["tool_calls"] = [{"function": {"name": "lamp", "arguments": given}}]
    assert texts(made, read(made, [line], chat_template=template))[0][1] == (
        'lamp{"room": "hall"}</s>'
    )
    if "tojson" in writes:
        line["messages"][1]["tool_calls"][0]["function"]["arguments"] = '{"room": '
        with pytest.raises(DataError, match=r"line 1.*not a JSON object"):
            read(made, [line], chat_template=template)


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_source_is_cut_as_its_tokenizer_cuts_it(read, side):
    made = pipeline(post_processor=framing("<s> $A </s>"))
    found = read(made, [pair("abcdefg", "x")], longest=5, languages=(), truncation_side=side)
    made.enable_truncation(5, direction=side)
    assert rows(found) == [(made.encode("abcdefg").ids, made.encode("x").ids)] and found.cut


def test_a_target_ends_once_in_a_token_that_stops(read):
    made = pipeline()
    lines = [pair("a", "b"), pair("a", "b</s>")]
    found = read(made, lines, languages=(), tokenizer_class="T5Tokenizer")
    assert texts(made, found) == [("a", "b</s>")] * 2


@pytest.mark.parametrize(
    ("kind", "english", "french", "form"),
    [
        ("NllbTokenizer", "eng_Latn", "fra_Latn", "{tag}{text}</s>"),
        ("MBartTokenizer", "en_XX", "fr_XX", "{text}</s>{tag}"),
    ],
)
def test_a_translation_is_tagged_with_its_languages(read, kind, english, french, form):
    words = ["<s>", "<pad>", "</s>", "<unk>", *"▁aeiosuy", "<mask>", english, french]
    if kind == "NllbTokenizer":
        model = models.BPE({word: i for i, word in enumerate(words)}, [], unk_token="<unk>")
    else:
        model = models.Unigram([(word, -1.0) for word in words], 3)
    made, line = tokenizers.Tokenizer(model), pair("yes", "oui")
    settings = {"tokenizer_class": kind, "additional_special_tokens": [english, french]}
    expected = [(form.format(tag=english, text="yes"), form.format(tag=french, text="oui"))]
    named = {"src_lang": english, "tgt_lang": french}
    for found in (
        read(made, [line], languages=(english, french), **settings),
        read(made, [line | named], languages=(), **settings),
        read(made, [line], languages=(), **settings, **named),
    ):
        assert texts(made, found) == expected
    for languages, complaint in [((), "must be told"), ((english, "a"), "does not have both")]:
        with pytest.raises(DataError, match=complaint):
            read(made, [line], languages=languages, **settings)
    with pytest.raises(DataError, match="and the command"):
        read(made, [line | named], languages=(french, english), **settings)


@pytest.mark.parametrize("unknown", ["<unk>", None])  # with none, the character is dropped
def test_an_answer_that_the_tokenizer_cannot_spell_is_not_learnt(read, unknown):
    made, bad = pipeline(unknown=unknown), chat("a", "bяc")
    found = read(made, [chat("я", "b<turn>"), bad], chat_template=TEMPLATE)
    assert [labels for _, labels in texts(made, found)] == ["b<turn></s>"]
    assert found.unwritable[0].endswith("line 2")
    assert texts(made, read(made, [{"text": "aяb"}]))[0][1] == "ab</s>"
    for lines in ([bad], [{"text": "я я"}], [pair("a", "я")] * 2 + [pair("a", "b")]):
        with pytest.raises(DataError, match="unknown to the tokenizer"):
            read(made, lines, chat_template=TEMPLATE)


@pytest.mark.parametrize(("ending", "more_stops"), [("<turn>\n", ["<turn>"]), ("\n\n", [])])
def test_every_turn_teaches_a_token_that_stops(read, ending, more_stops):
    made, template = pipeline(), TEMPLATE.replace("</s>", "{{ " + json.dumps(ending) + " }}")
    found = read(made, [chat("a", "b", "c", "d")], chat_template=template)
    whole = "<s>u:a.a:b.u:c.a:d.</s>"
    assert texts(made, found) == [(whole.replace(".", ending), f"b{ending}</s>d{ending}</s>")]
    assert [made.id_to_token(token) for token in found.stops] == ["</s>", *more_stops]


def test_a_completion_ends_in_the_token_that_the_runtime_stops_at(read):
    made = pipeline()
    found = read(made, [pair("a", "b")], Config(end_tokens=(made.token_to_id("<turn>"),)))
    assert texts(made, found) == [("ab<turn>", "b<turn>")]


def test_an_answer_follows_the_prompt_that_the_template_asks_with(read):
    made, template = pipeline(), TEMPLATE.replace("a:{%", "a:<think></think>{%")
    assert texts(made, read(made, [chat("a", "b")], chat_template=template)) == [
        ("<s>u:a</s>a:<think></think>b</s>", "b</s>")
    ]
    with pytest.raises(DataError, match="asks for no reasoning"):
        read(made, [chat("a", "<think>hm</think>b")], chat_template=template)


def test_reasoning_that_the_template_drops_is_put_back(read):
    dropping = TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]")
    made, template = pipeline(), dropping.replace("a:{%", "a:<think>{%")
    lines = [chat("a", "<think>hm</think>b"), chat("a", "<think></think>b")]
    assert texts(made, read(made, lines, chat_template=template)) == [
        ("<s>u:a</s>a:<think>hm</think>b</s>", "hm</think>b</s>"),
        ("<s>u:a</s>a:<think></think>b</s>", "</think>b</s>"),
    ]
    with pytest.raises(DataError, match="line 1, message 2: the chat template asks for reasoning"):
        read(made, [chat("c", "d")], chat_template=template)


def test_keys_beside_a_chat_are_used_or_named(read):
    made, template = pipeline(), "{{ greeting }}{{ 'no' if quiet }}" + TEMPLATE
    line = chat("a", "b") | {"prompt": "a", "system": "be"}
    line["chat_template_kwargs"] = {"greeting": "hi", "quiet": False}
    line["messages"][1]["id"] = 7
    with pytest.warns(Notice) as notices:
        found = read(made, [line], chat_template=template)
    assert texts(made, found) == [("hi<s>s:be</s>u:a</s>a:b</s>", "b</s>")]
    assert [str(each.message).rpartition(": ")[2] for each in notices] == [
        "'prompt'",
        "'quiet', 'id'",
    ]


@pytest.mark.parametrize(
    ("of_line", "of_answer"),
    [
        ({"chat_template_kwargs": {"greting": "ho"}}, {}),
        ({"tools": [{"name": "lamp"}]}, {}),
        ({"weight": 0}, {}),
        ({}, {"wieght": 0}),
        ({}, {"function_call": {"name": "lamp"}}),
        ({}, {"reasoning_content": "hm"}),
    ],
)
def test_a_key_that_was_meant_to_count_and_would_not_is_refused(read, of_line, of_answer):
    line = chat("a", "b") | of_line
    line["messages"][1] |= of_answer
    with pytest.raises(DataError, match=r"line 1: '\w+' would have no effect"):
        read(pipeline(), [line], chat_template=TEMPLATE)
