"""A model's tokenizer and chat template, and the folder in which they travel."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2.sandbox

from htpforge.errors import UserError
from htpforge.language.settings import Settings, read_json

if TYPE_CHECKING:
    from tokenizers import Tokenizer

TOKENIZER, LANGUAGE_FILE = "tokenizer.json", "language.json"


@dataclass(frozen=True)
class Text:
    settings: Settings
    tokenizer: "Tokenizer"
    template: str
    words: dict[str, str]  # what the template may name, such as `bos_token`

    @classmethod
    def of_model(cls, folder: Path, settings: Settings) -> "Text":
        config = read_json(folder / "tokenizer_config.json", optional=True)
        template, file = config.get("chat_template"), folder / "chat_template.jinja"
        if file.is_file():
            template = file.read_text("utf-8", "replace")
        elif isinstance(template, list):
            template = next(
                (each.get("template") for each in template if each.get("name") == "default"), None
            )
        words = {key: word for key, word in config.items() if key.endswith("_token")}
        words = {key: word.get("content") if isinstance(word, dict) else word for key, word in words.items()}
        named = {key: word for key, word in words.items() if isinstance(word, str)}
        return cls(settings, _tokenizer(folder / TOKENIZER, settings), str(template or ""), named)

    @classmethod
    def read(cls, folder: Path) -> "Text":
        """From `hf_to_onnx`'s `tokenizer` output, or a bundle."""
        record = read_json(folder / LANGUAGE_FILE)
        settings = Settings.parse(record["settings"])
        return cls(
            settings, _tokenizer(folder / TOKENIZER, settings), record["chat_template"], record["words"]
        )

    def record(self) -> dict[str, Any]:
        chat = {"chat_template": self.template, "words": self.words}
        return {"version": 1, "settings": self.settings.record(), "start": self.start, **chat}

    @property
    def start(self) -> list[int]:
        """The token that the tokenizer puts before any text, if there is one."""
        encoded = self.tokenizer.encode("a")
        return encoded.ids[: encoded.special_tokens_mask[0]] if encoded.ids else []

    def tokens(self, text: str) -> list[int]:
        """Without that token."""
        found = self.tokenizer.encode(text, add_special_tokens=False).ids
        return found[len(self.start) :] if found[:1] == self.start else found

    def chat(self, messages: Sequence[Any], *, to_answer: bool = False) -> str:
        def refuse(why: str) -> None:
            raise jinja2.TemplateError(why)

        sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, ensure_ascii=False, **options)
        values = {"messages": messages, "add_generation_prompt": to_answer, "raise_exception": refuse}
        try:
            return sandbox.from_string(self.template).render(self.words | values)
        except Exception as error:  # A template may fail in any way.
            raise UserError(
                f"the model's chat template fails: {error}.", "Give plain text instead."
            ) from None


def _tokenizer(path: Path, settings: Settings) -> "Tokenizer":
    try:
        from tokenizers import Tokenizer
    except ImportError:
        raise UserError(
            "A language model needs tokenizers, which is not installed.",
            "Run `pip install 'htpforge[language]'`.",
        ) from None
    fix = "Give the model's own. Transformers writes one with `AutoTokenizer.save_pretrained`."
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # The library raises nothing narrower.
        raise UserError(f"{path} cannot be read: {error}.", fix) from None
    if (highest := max(tokenizer.get_vocab().values(), default=0)) >= settings.vocabulary:
        raise UserError(
            f"{path} has a token {highest}, and the model only {settings.vocabulary} tokens.", fix
        )
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer
