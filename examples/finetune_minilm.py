"""Turn the published all-MiniLM-L6-v2 embedding model into a classifier, with LoRA and a head.

pip install huggingface_hub tokenizers
python finetune_minilm.py [--quantized]
"""

import itertools
import sys

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import onnxgrad

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
# Made-up reviews. The held-out ones use other subjects and other words.
TRAINING = (
    ["The film", "This phone", "Our hotel", "The soup", "Her lecture", "The update"],
    [["awful", "dull", "broken", "a waste of money"], ["great", "lovely", "superb", "a delight"]],
)
HELD_OUT = (
    ["The concert", "This kettle", "My commute"],
    [["dreadful", "useless", "a letdown"], ["excellent", "charming", "a pleasure"]],
)


def encoded(tokenizer: Tokenizer, subjects: list[str], verdicts: list[list[str]]) -> dict:
    rows = [
        (f"{subject} was {verdict}.", label)
        for label, words in enumerate(verdicts)
        for subject, verdict in itertools.product(subjects, words)
    ]
    tokens = tokenizer.encode_batch([text for text, _ in rows])
    return {
        "input_ids": np.array([each.ids for each in tokens]),
        "attention_mask": np.array([each.attention_mask for each in tokens]),
        "token_type_ids": np.array([each.type_ids for each in tokens]),
        "target": np.array([label for _, label in rows]),
    }


def main() -> None:
    file = "model_quantized.onnx" if "--quantized" in sys.argv else "model.onnx"
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()
    training, held_out = encoded(tokenizer, *TRAINING), encoded(tokenizer, *HELD_OUT)

    trainer = onnxgrad.Trainer(
        hf_hub_download(REPOSITORY, f"onnx/{file}"),
        loss="cross_entropy",
        optimizer=onnxgrad.AdamW(lr=2e-3),
        head=onnxgrad.Head(2, pooling="mean"),
        lora=onnxgrad.LoRA(["*.query.weight", "*.value.weight"], rank=8),
    )
    print("before:", trainer.evaluate(held_out))
    trainer.fit(training, epochs=5, batch_size=16, validation=held_out, on_epoch=print)
    trainer.save("minilm-sentiment.onnx")
    print("wrote minilm-sentiment.onnx, whose new output is `logits`")


if __name__ == "__main__":
    main()
