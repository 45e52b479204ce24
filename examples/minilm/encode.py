"""A stage of this repo's own: each line of a text file becomes one sample of the model's three inputs."""

import json
import re
import unicodedata

from htpforge import Context, Input, Output, stage


def words(line: str) -> list[str]:
    """In lower case, without accents, and with each mark apart: uncased BERT's rules, for Latin script."""
    plain = "".join(c for c in unicodedata.normalize("NFD", line.lower()) if not unicodedata.combining(c))
    return re.findall(r"[^\W_]+|\S", plain)


def pieces(word: str, vocabulary: dict[str, int]) -> list[str]:
    """WordPiece: again and again, the longest start that is in the vocabulary."""
    found: list[str] = []
    while word:
        mark = "##" if found else ""
        end = next((end for end in range(len(word), 0, -1) if mark + word[:end] in vocabulary), None)
        if end is None:
            return ["[UNK]"]
        found.append(mark + word[:end])
        word = word[end:]
    return found


@stage(
    inputs={"text": Input(), "tokenizer": Input()},
    outputs={"arrays": Output("arrays")},
    options={
        "type": "object",
        "additionalProperties": False,
        "properties": {"tokens": {"type": "integer", "minimum": 2, "default": 128}},
    },
    packages=["numpy"],
)
def encode(ctx: Context) -> None:
    import numpy as np

    vocabulary = json.loads(ctx.inputs["tokenizer"].read_text(encoding="utf-8"))["model"]["vocab"]
    length = ctx.options["tokens"]
    ctx.outputs["arrays"].mkdir()
    lines = ctx.inputs["text"].read_text(encoding="utf-8").splitlines()
    for number, line in enumerate(filter(str.strip, lines)):
        text = [piece for word in words(line) for piece in pieces(word, vocabulary)]
        tokens = ["[CLS]", *text[: length - 2], "[SEP]"]
        padded = tokens + ["[PAD]"] * (length - len(tokens))
        np.savez(
            ctx.outputs["arrays"] / f"{number:05}.npz",
            input_ids=np.array([[vocabulary[token] for token in padded]], np.int64),
            attention_mask=(np.arange(length)[None] < len(tokens)).astype(np.int64),
            token_type_ids=np.zeros((1, length), np.int64),
        )
