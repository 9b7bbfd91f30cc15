"""Tiny language models in the exporters' layouts, and oracles that run their files as they are."""

import json

import numpy as np
import onnx

from ...support import normal, parse, runner

WIDTH, HEADS, HEAD = 32, 2, 16
START, END = 1, 2
IGNORED = -100
_CACHE = f"float[batch_size, {HEADS}, past_sequence_length, {HEAD}]"
_RENEWED = f"float[batch_size, {HEADS}, total_sequence_length, {HEAD}]"
_TOKENS = "int64[batch_size, sequence_length]"
_SPLIT = f"Constant <value = int64[4] {{0, 0, {HEADS}, {HEAD}}}> ()"


def _matrices(names, seed, width=WIDTH):
    return {
        name: normal(width, width, seed=seed + index) / np.float32(width**0.5)
        for index, name in enumerate(names.split())
    }


def _packed(name, matrix):
    """As MatMulNBits takes it: 4 bits in blocks of 16, with 8 for zero."""
    blocks = matrix.T.reshape(matrix.shape[1], -1, 16)
    scales = np.abs(blocks).max(-1) / 7
    levels = (np.round(blocks / scales[..., None]) + 8).astype(np.uint8)
    return {
        f"{name}_Q4": levels[..., ::2] | levels[..., 1::2] << 4,
        f"{name}_scales": scales.ravel(),
    }


def genai_folder(folder, vocabulary=40, int4=False, width=WIDTH, soft_cap=None):
    """One block with fused attention, which takes the sum of its mask for a row's length."""
    weights = _matrices("wq wk wv wo up down", 0, width)
    weights["head"] = normal(width, vocabulary, seed=9) / np.float32(width**0.5)
    heads = width // HEAD

    def linear(x, name):
        if not int4:
            return f"MatMul({x}, {name})"
        matrix = weights.pop(name)
        weights.update(_packed(name, matrix))
        sizes = f"K = {matrix.shape[0]}, N = {matrix.shape[1]}, bits = 4, block_size = 16"
        return f"com.microsoft.MatMulNBits <{sizes}> ({x}, {name}_Q4, {name}_scales)"

    angles = np.arange(64)[:, None] / 100 ** (np.arange(HEAD // 2) / (HEAD // 2))
    cache, renewed = (each.replace(f", {HEADS},", f", {heads},") for each in (_CACHE, _RENEWED))
    capped = (
        f"cap = Constant <value_float = {soft_cap}> () s = Div(raw, cap) t = Tanh(s) logits = Mul(t, cap)"
        if soft_cap
        else "logits = Identity(raw)"
    )
    text = f"""g ({_TOKENS} input_ids, int64[batch_size, total_sequence_length] attention_mask,
            {cache} "past_key_values.0.key", {cache} "past_key_values.0.value")
        => (float[batch_size, sequence_length, {vocabulary}] logits,
            {renewed} "present.0.key", {renewed} "present.0.value") {{
        one = Constant <value_int = 1> ()
        axis = Constant <value_ints = [1]> ()
        counts = ReduceSum <keepdims = 0> (attention_mask, axis)
        last = Sub(counts, one)
        lasts = Cast <to = 6> (last)
        sizes = Shape(attention_mask)
        length = Gather(sizes, one)
        total = Cast <to = 6> (length)
        x = Gather(embedding, input_ids)
        n = SimplifiedLayerNormalization <axis = -1, epsilon = 1e-5> (x, norm)
        q = {linear("n", "wq")}
        k = {linear("n", "wk")}
        v = {linear("n", "wv")}
        a, "present.0.key", "present.0.value" = com.microsoft.GroupQueryAttention
            <num_heads = {heads}, kv_num_heads = {heads}, do_rotary = 1>
            (q, k, v, "past_key_values.0.key", "past_key_values.0.value", lasts, total, cos_cache, sin_cache)
        o = {linear("a", "wo")}
        h = Add(x, o)
        u = {linear("h", "up")}
        gate = Sigmoid(u)
        gated = Mul(u, gate)
        d = {linear("gated", "down")}
        y = Add(h, d)
        raw = {linear("y", "head")}
        {capped}
    }}"""
    model = parse(
        text,
        domains={"com.microsoft": 1},
        embedding=normal(vocabulary, width, seed=8),
        norm=1 + normal(width, seed=7) / 10,
        cos_cache=np.cos(angles).astype(np.float32),
        sin_cache=np.sin(angles).astype(np.float32),
        **weights,
    )
    folder.mkdir()
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="model.onnx.data")
    decoder = {"filename": "model.onnx", "head_size": HEAD}
    config = {"type": "llama", "decoder": decoder, "eos_token_id": END, "context_length": 64}
    (folder / "genai_config.json").write_text(json.dumps({"model": config}))
    return folder


def _branch(p, cached, vocabulary):
    """Attention to earlier tokens and to the encoder's, in standard operators."""
    caches = [
        f'{p}{n} = Concat <axis = 2> ("past_key_values.0.decoder.{kind}", {p}{n}t)'
        if cached
        else f"{p}{n} = Identity({p}{n}t)"
        for n, kind in (("k", "key"), ("v", "value"))
    ]
    heads = [
        f"{p}{n}0 = MatMul({p}x, w{n}) {p}{n}1 = Reshape({p}{n}0, {p}split)"
        f" {p}{n}t = Transpose <perm = [0, 2, 1, 3]> ({p}{n}1)"
        for n in "qkv"
    ]
    return f"""{p}g () => (float[?, ?, {vocabulary}] {p}logits, float[?, ?, ?, ?] {p}k, float[?, ?, ?, ?] {p}v) {{
        {p}split = {_SPLIT}
        {p}join = Constant <value_ints = [0, 0, {WIDTH}]> ()
        {p}x = Gather(embedding, input_ids)
        {" ".join(heads + caches)}
        {p}kT = Transpose <perm = [0, 1, 3, 2]> ({p}k)
        {p}s = MatMul({p}qt, {p}kT)
        {p}e = Exp({p}s)
        {p}seen = {"Identity" if cached else "Trilu <upper = 0>"} ({p}e)
        {p}last = Constant <value_ints = [-1]> ()
        {p}sum = ReduceSum({p}seen, {p}last)
        {p}shares = Div({p}seen, {p}sum)
        {p}a = MatMul({p}shares, {p}v)
        {p}aT = Transpose <perm = [0, 2, 1, 3]> ({p}a)
        {p}own = Reshape({p}aT, {p}join)
        {p}h = Add({p}x, {p}own)
        {p}asked = MatMul({p}h, cross)
        {p}encoded = Transpose <perm = [0, 2, 1]> (encoder_hidden_states)
        {p}c = MatMul({p}asked, {p}encoded)
        {p}mask = Cast <to = 9> (encoder_attention_mask)
        {p}second = Constant <value_ints = [1]> ()
        {p}masks = Unsqueeze({p}mask, {p}second)
        {p}never = Constant <value_float = -1e9> ()
        {p}kept = Where({p}masks, {p}c, {p}never)
        {p}p = Softmax({p}kept)
        {p}read = MatMul({p}p, encoder_hidden_states)
        {p}y = Add({p}h, {p}read)
        {p}logits = MatMul({p}y, head)
    }}"""


def optimum_folder(folder, vocabulary=40):
    """An encoder and a merged decoder, which both hold the one embedding, as T5's do."""
    embedding = normal(vocabulary, WIDTH, seed=8) / 2
    encoder = f"""g ({_TOKENS} input_ids, {_TOKENS} attention_mask)
        => (float[batch_size, sequence_length, {WIDTH}] last_hidden_state) {{
        x = Gather(embedding, input_ids) m = MatMul(x, mix) last_hidden_state = Tanh(m)
    }}"""
    decoder = f"""g (int64[batch_size, encoder_sequence_length] encoder_attention_mask,
            int64[batch_size, decoder_sequence_length] input_ids,
            float[batch_size, encoder_sequence_length, {WIDTH}] encoder_hidden_states,
            {_CACHE} "past_key_values.0.decoder.key", {_CACHE} "past_key_values.0.decoder.value",
            bool[1] use_cache_branch)
        => (float[batch_size, decoder_sequence_length, {vocabulary}] logits,
            {_RENEWED} "present.0.decoder.key", {_RENEWED} "present.0.decoder.value") {{
        logits, "present.0.decoder.key", "present.0.decoder.value" = If (use_cache_branch)
            <then_branch = {_branch("later_", True, vocabulary)},
             else_branch = {_branch("first_", False, vocabulary)}>
    }}"""
    head = normal(WIDTH, vocabulary, seed=9) / 4
    folder.mkdir()
    onnx.save(
        parse(encoder, embedding=embedding, **_matrices("mix", 5)), folder / "encoder_model.onnx"
    )
    onnx.save(
        parse(decoder, embedding=embedding, head=head, **_matrices("wq wk wv cross", 0)),
        folder / "decoder_model_merged.onnx",
    )
    config = {
        "model_type": "t5",
        "decoder_start_token_id": START,
        "eos_token_id": END,
        "pad_token_id": 0,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def feeds_for(model, tokens):
    """A decoder's inputs for one row, with no cache."""
    feeds = {"input_ids": np.array([tokens]), "use_cache_branch": np.array([False])}
    feeds["attention_mask"] = np.ones_like(feeds["input_ids"])
    for x in model.graph.input:
        if x.name.startswith("past"):
            heads = x.type.tensor_type.shape.dim[1].dim_value
            feeds[x.name] = np.zeros((1, heads, 0, HEAD), np.float32)
    return {x.name: feeds[x.name] for x in model.graph.input if x.name in feeds}


class Plain:
    """A folder on plain onnxruntime, one row at a time, with some tensors moved in every file."""

    def __init__(self, folder, **moves):
        self.files = {path.stem: onnx.load(path) for path in folder.glob("*.onnx")}
        for tensor in (t for file in self.files.values() for t in file.graph.initializer):
            if tensor.name in moves:
                array = onnx.numpy_helper.to_array(tensor) + moves[tensor.name]
                tensor.CopyFrom(onnx.numpy_helper.from_array(array.astype(np.float32), tensor.name))
        self._runs = {name: runner(file) for name, file in self.files.items()}

    def logits(self, tokens, source=None):
        name = "model" if source is None else "decoder_model_merged"
        feeds = feeds_for(self.files[name], tokens)
        if source is not None:
            given = {
                "input_ids": np.array([source]),
                "attention_mask": np.ones((1, len(source)), np.int64),
            }
            feeds["encoder_hidden_states"] = self._runs["encoder_model"](given)["last_hidden_state"]
            feeds["encoder_attention_mask"] = given["attention_mask"]
        return self._runs[name](feeds)["logits"][0].astype(np.float64)

    def loss(self, batch, smoothing=0.0):
        losses = []
        for tokens, mask, labels in zip(
            *(batch[k] for k in ("input_ids", "attention_mask", "labels")), strict=True
        ):
            if "encoder_model" in self.files:
                targets = labels[labels != IGNORED]
                logits = self.logits([START, *targets[:-1]], tokens[mask > 0])
            else:
                logits, targets = self.logits(tokens[mask > 0])[:-1], labels[mask > 0][1:]
            surprise = np.logaddexp.reduce(logits, axis=-1, keepdims=True) - logits
            losses += [
                (1 - smoothing) * row[target] + smoothing * row.mean()
                for row, target in zip(surprise, targets, strict=True)
                if target != IGNORED
            ]
        return np.mean(losses)

    def greedy(self, prompt, count):
        """Without a cache."""
        new = []
        while len(new) < count and END not in new:
            encodes = "encoder_model" in self.files
            logits = self.logits([START, *new], prompt) if encodes else self.logits([*prompt, *new])
            new.append(int(logits[-1].argmax()))
        return new


def padded_batch(lengths=(7, 4, 6), vocabulary=40, left=False, seed=0):
    """The first two tokens of each row are its prompt."""
    tokens = np.random.default_rng(seed).integers(3, vocabulary, (len(lengths), max(lengths)))
    places = np.arange(max(lengths))
    mask = places < np.array(lengths)[:, None]
    batch = {
        "input_ids": np.where(mask, tokens, 0),
        "attention_mask": mask.astype(np.int64),
        "labels": np.where(mask & (places >= 2), tokens, IGNORED),
    }
    if not left:
        return batch
    return {
        k: np.stack([np.roll(row, -n) for row, n in zip(x, lengths, strict=True)])
        for k, x in batch.items()
    }


def pairs(seed=0):
    """For an encoder and a decoder."""
    return padded_batch(seed=seed) | {
        "labels": np.array([[5, 9, 4, END], [7, END, IGNORED, IGNORED], [8, 8, END, IGNORED]])
    }


def add_tokenizer(folder, template):
    """One token for each letter, and for each of <pad>, <s> and </s>, which are 0, START and END."""
    from tokenizers import Tokenizer, decoders, models, processors

    special = ["<pad>", "<s>", "</s>", "<unk>"]
    words = [*special, *"abcdefghijklmnopqrstuvwxyz :?.\né"]
    tokenizer = Tokenizer(
        models.BPE({word: i for i, word in enumerate(words)}, [], unk_token="<unk>")
    )
    tokenizer.add_special_tokens(special)
    tokenizer.decoder = decoders.Fuse()
    added = "$A </s>" if (folder / "encoder_model.onnx").exists() else "<s> $A"
    tokenizer.post_processor = processors.TemplateProcessing(
        added, special_tokens=[("<s>", START), ("</s>", END)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    config = dict(zip(["pad_token", "bos_token", "eos_token", "unk_token"], special, strict=True))
    config |= {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder
