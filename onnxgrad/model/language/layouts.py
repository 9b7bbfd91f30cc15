"""Which files of a language model's folder do what, and what its configuration says."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...errors import ModelError
from ...graph.names import quoted

TOKENIZER_FILE = "tokenizer.json"
GENAI_CONFIG, GENERATION_CONFIG = "genai_config.json", "generation_config.json"
GENAI_SECTIONS = ("model", "search")
LEAST_LENGTHS = ("min_length", "min_new_tokens")
_ENCODER, _WITH_PAST = "encoder_model", "decoder_with_past_model"
_DECODERS = ("decoder_model", "decoder_model_merged", "model")  # the first one found trains
# A variant has a suffix, as in decoder_model_merged_quantized.onnx.
_OPTIMUM_NAME = re.compile(
    rf"({_ENCODER}|{_WITH_PAST}|decoder_model_merged|decoder_model|model)(_\w+)?\.onnx"
)


@dataclass(frozen=True)
class Config:
    """The few settings that a graph does not show."""

    kind: str | None = None
    head_size: int | None = None
    heads: int | None = None
    start_token: int | None = None  # the first input of a decoder that has an encoder
    pad_token: int | None = None
    end_tokens: tuple[int, ...] = ()
    longest: int | None = None  # the most tokens that the decoder takes
    vocabulary: int | None = None
    shortest: int = 0  # the runtime does not stop before so many tokens
    forced_token: int | None = None  # what the runtime makes the decoder say first
    ties_embeddings: bool = True  # whether an encoder and a decoder may read one table of tokens
    ties_layers: bool = False  # whether they share all the layers that both have

    @property
    def starts_with_last_label(self) -> bool:
        """That label names the language."""
        return self.kind in ("mbart", "plbart")

    @staticmethod
    def of(folder: Path) -> Config:
        genai, search = (read_settings(folder / GENAI_CONFIG).get(k, {}) for k in GENAI_SECTIONS)
        plain = read_settings(folder / "config.json")
        merged = plain.get("text_config", {}) | plain | read_settings(folder / GENERATION_CONFIG)
        merged |= search | genai | genai.get("decoder", {})

        def first(*keys: str) -> Any:
            return next((merged[key] for key in keys if merged.get(key) is not None), None)

        ends, ties_layers = first("eos_token_id"), bool(first("tie_encoder_decoder"))
        # Two whole models, as in bert2bert. Every other kind saves that key as false, and ignores it.
        is_composite = str(first("model_type")).endswith("encoder-decoder")
        return Config(
            first("model_type", "type"),
            first("head_size", "head_dim"),
            first("num_attention_heads", "n_head"),
            first("decoder_start_token_id"),
            first("pad_token_id"),
            tuple(ends if isinstance(ends, list) else [] if ends is None else [ends]),
            first(
                "context_length", "max_target_positions", "max_position_embeddings", "n_positions"
            ),
            None if "decoder_vocab_size" in merged else first("vocab_size"),
            max(merged.get(key) or 0 for key in LEAST_LENGTHS),
            first("forced_bos_token_id"),
            not is_composite and first("share_encoder_decoder_embeddings") is not False,
            ties_layers,
        )

    @staticmethod
    def beside(file: Path) -> Config:
        return Config.of(home_of(file))


def home_of(file: Path) -> Path:
    """The folder with a graph's configuration. Published ones keep their graphs below, in `onnx`."""
    folder = file.absolute().parent
    own = any((folder / name).exists() for name in (GENAI_CONFIG, "config.json"))
    return folder.parent if folder.name == "onnx" and not own else folder


def decides_the_model(file: Path) -> bool:
    """Whether a runtime that opens the folder would read a file of this name."""
    named = file.name in (GENAI_CONFIG, "config.json", GENERATION_CONFIG)
    return named or decides_the_tokens(file) or bool(_OPTIMUM_NAME.fullmatch(file.name))


def has_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in (TOKENIZER_FILE, "vocab.*", "*.model"))


def decides_the_tokens(file: Path) -> bool:
    return file.name == "chat_template.jinja" or file.name.startswith("tokenizer")


def read_settings(path: Path) -> dict[str, Any]:
    try:
        settings = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {path}: {error}") from None
    if not isinstance(settings, dict):
        raise ModelError(f"{path} does not hold a JSON object")
    return settings


@dataclass(frozen=True)
class FolderLayout:
    """Files go by their paths within the folder."""

    exporter: str
    decoders: list[str]  # the first one trains
    encoder: str | None = None

    @property
    def files(self) -> list[str]:
        return [*filter(None, [self.encoder]), *self.decoders]

    @staticmethod
    def of(folder: Path) -> FolderLayout:
        if (folder / GENAI_CONFIG).exists():
            return _of_genai(folder, read_settings(folder / GENAI_CONFIG).get("model", {}))
        for place in (folder, folder / "onnx"):
            variants: dict[str, dict[str, str]] = {}
            for file in sorted(place.glob("*.onnx")):
                if named := _OPTIMUM_NAME.fullmatch(file.name):
                    role, variant = named.groups("")
                    variants.setdefault(variant, {})[role] = file.relative_to(folder).as_posix()
            if variants:
                return _of_optimum(folder, variants)
        graphs = [file.name for file in sorted(folder.glob("*.onnx"))]
        raise ModelError(
            f"{folder} is a folder, but not a language model's: it has no {GENAI_CONFIG}, model.onnx"
            f" or decoder_model*.onnx" + (f". Name one of {quoted(graphs)}" if graphs else "")
        )


def _of_genai(folder: Path, model: Mapping[str, Any]) -> FolderLayout:
    parts = {k: v["filename"] for k, v in model.items() if isinstance(v, dict) and "filename" in v}
    if others := [part for part in parts if part != "decoder"]:
        raise ModelError(
            f"{folder} has parts beside its decoder ({quoted(others)}). Of onnxruntime-genai's"
            " folders only those of a lone decoder train: export this model with Optimum"
        )
    name = parts.get("decoder")
    if not isinstance(name, str) or Path(name).is_absolute() or ".." in Path(name).parts:
        raise ModelError(f"{folder / GENAI_CONFIG} names no decoder file inside the folder")
    return FolderLayout("onnxruntime-genai", [name])


def _of_optimum(folder: Path, variants: Mapping[str, Mapping[str, str]]) -> FolderLayout:
    usable = {name: files for name, files in variants.items() if files.keys() & set(_DECODERS)}
    if "" not in usable and len(usable) != 1:
        found = quoted(name for files in variants.values() for name in files.values())
        what = "several variants: keep one" if usable else "no decoder that starts without a cache"
        raise ModelError(f"{folder} has {found}, so {what}")
    files = usable.get("") or next(iter(usable.values()))
    # An encoder is often kept more exact than its decoder.
    encoders = [each[_ENCODER] for each in (files, *variants.values()) if _ENCODER in each]
    decoders = [files[role] for role in (*_DECODERS, _WITH_PAST) if role in files]
    return FolderLayout("Optimum", decoders, next(iter(encoders), None))
