"""Text to token ids and back: UTF-8 bytes, or a Hugging Face tokenizer.json."""

import codecs
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, cast, runtime_checkable

import tokenizers

from .chat import NO_TEMPLATE, Messages, render_chat
from .files import parse_object, read_text
from .hub import Source

REPLACEMENT = "\ufffd"
TOKENIZER_FILE = "tokenizer.json"
SETTINGS_FILE, SPECIAL_FILE = "tokenizer_config.json", "special_tokens_map.json"
TEMPLATE_FILE, GENERATION_FILE = "chat_template.jinja", "generation_config.json"
COMPANION_FILES = (SETTINGS_FILE, SPECIAL_FILE, TEMPLATE_FILE, GENERATION_FILE)
MAX_LEAD_IN = 8  # tokens; a character takes at most four


class TextStream(Protocol):
    """Decodes one token at a time. The pieces never split a character."""

    def step(self, token_id: int) -> str: ...

    def flush(self) -> str:
        """What was held back, with U+FFFD for an unfinished character."""


@runtime_checkable
class Tokenizer(Protocol):
    @property
    def vocab_size(self) -> int: ...

    @property
    def eos_id(self) -> int | None:
        """What separates documents."""

    @property
    def eos_ids(self) -> frozenset[int]:
        """Every id that ends a turn."""

    def chat_prompt(self, messages: Messages, **template_variables: Any) -> list[int]:
        """A conversation in the model's chat template, up to where the assistant's next answer starts."""

    def encode(self, text: str) -> list[int]: ...

    def decode(self, ids: Sequence[int]) -> str: ...

    def stream(self, after: Sequence[int] = ()) -> TextStream:
        """Decodes the tokens that follow `after`, whose own text it leaves out."""


def _as_bytes(ids: Sequence[int]) -> bytes:
    # A model's vocabulary may be larger than 256. UTF-8 never uses 0xFF, so those ids decode to U+FFFD.
    return bytes(min(token, 0xFF) for token in ids)


class _ByteStream:
    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def step(self, token_id: int) -> str:
        return self._decoder.decode(_as_bytes([token_id]))

    def flush(self) -> str:
        return self._decoder.decode(b"", final=True)


class ByteTokenizer:
    """A token is a byte of UTF-8. There is no end-of-text token."""

    vocab_size = 256
    eos_id = None
    eos_ids: frozenset[int] = frozenset()

    def chat_prompt(self, messages: Messages, **template_variables: Any) -> list[int]:
        raise ValueError(NO_TEMPLATE)

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def decode(self, ids: Sequence[int]) -> str:
        return _as_bytes(ids).decode(errors="replace")

    def stream(self, after: Sequence[int] = ()) -> TextStream:
        return _ByteStream()


class _WindowStream:
    """Decodes new tokens after those of the last piece, since a token's text may depend on the one before it."""

    def __init__(self, tokenizer: Tokenizer, after: Sequence[int]) -> None:
        self._decode = tokenizer.decode
        self._shown: list[int] = []
        self._held: list[int] = []
        # Decoders drop the space before a text's first word, so start from the last whole characters of `after`.
        for count in range(1, min(len(after), MAX_LEAD_IN) + 1):
            if (text := self._decode(after[-count:])) and REPLACEMENT not in text:
                self._shown = list(after[-count:])
                break

    def step(self, token_id: int) -> str:
        self._held.append(token_id)
        text = self._held_text()
        if not text or text.endswith(REPLACEMENT):
            return ""
        self._shown, self._held = self._held, []
        return text

    def flush(self) -> str:
        text = self._held_text()
        self._shown, self._held = self._shown + self._held, []
        return text

    def _held_text(self) -> str:
        return self._decode(self._shown + self._held)[len(self._decode(self._shown)) :]


def end_ids(file_name: str, settings: Mapping[str, Any]) -> list[int]:
    ids = settings.get("eos_token_id")
    ids = [] if ids is None else ids if isinstance(ids, list) else [ids]
    if not all(type(token) is int and token >= 0 for token in ids):
        raise ValueError(f"{file_name} has eos_token_id={settings['eos_token_id']!r}; expected a token id or a list")
    return ids


def _special_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    """Such as bos_token. Older files give each as an object."""
    extra = settings.get("extra_special_tokens")
    named = {key: value for key, value in settings.items() if key.endswith("_token")}
    named |= extra if isinstance(extra, dict) else {}
    texts = {key: value.get("content") if isinstance(value, dict) else value for key, value in named.items()}
    return {key: text for key, text in texts.items() if isinstance(text, str)}


def _chat_templates(settings: Mapping[str, Any], file: str | None) -> dict[str, str]:
    match settings.get("chat_template") if file is None else file:
        case None:
            return {}
        case str(template):
            return {"default": template}
        case list(named) if all(isinstance(entry, dict) and {"name", "template"} <= entry.keys() for entry in named):
            return {entry["name"]: entry["template"] for entry in named}
    raise ValueError(f"{SETTINGS_FILE} has a chat_template that is neither a string nor a list of named templates")


class HuggingFaceTokenizer:
    """`definition` is the text of a tokenizer.json, and `companions` that of any COMPANION_FILES, by name.

    Special tokens decode to nothing. `eos_ids` end a turn, beside `eos_token` and those of generation_config.json.
    """

    def __init__(
        self,
        definition: str,
        eos_token: str | None = None,
        companions: Mapping[str, str] | None = None,
        eos_ids: Iterable[int] = (),
    ) -> None:
        self.definition, self.companions = definition, dict(companions or {})
        settings, special, generation = (
            parse_object(name, self.companions.get(name, "{}"))
            for name in (SETTINGS_FILE, SPECIAL_FILE, GENERATION_FILE)
        )
        try:
            self.backend = tokenizers.Tokenizer.from_str(definition)
            # Some tokens are added in the settings alone.
            added = sorted(settings.get("added_tokens_decoder", {}).items(), key=lambda entry: int(entry[0]))
            missing = [token for _, token in added if self.backend.token_to_id(token["content"]) is None]
            self.backend.add_tokens([tokenizers.AddedToken(**token) for token in missing])
        except Exception as error:  # the library raises bare Exceptions
            raise ValueError(f"not a Hugging Face tokenizer.json ({error})") from error
        # A file's own truncation would silently cut every document short.
        self.backend.no_truncation()
        self.backend.no_padding()
        self.vocab_size = max(self.backend.get_vocab().values(), default=-1) + 1
        self.special_tokens = _special_tokens(special) | _special_tokens(settings)
        self.chat_templates = _chat_templates(settings, self.companions.get(TEMPLATE_FILE))
        self.eos_token = self.special_tokens.get("eos_token") if eos_token is None else eos_token
        self.eos_id: int | None = None if self.eos_token is None else self.backend.token_to_id(self.eos_token)
        if self.eos_token is not None and self.eos_id is None:
            raise ValueError(f"the end-of-text token {self.eos_token!r} is not in the vocabulary")
        ends = (self.eos_id, *eos_ids, *end_ids(GENERATION_FILE, generation))
        self.eos_ids = frozenset(token for token in ends if token is not None)

    @classmethod
    def load(
        cls, source: str | os.PathLike[str], eos_token: str | None = None, eos_ids: Iterable[int] = ()
    ) -> "HuggingFaceTokenizer":
        """From a tokenizer.json, its folder or a hub name. `eos_token` defaults to that of the files beside it."""
        try:
            path = Source(source).fetch([TOKENIZER_FILE, *COMPANION_FILES])
            file = path / TOKENIZER_FILE if path.is_dir() else path
            beside = [file.with_name(name) for name in COMPANION_FILES]
            companions = {other.name: read_text(other) for other in beside if other.is_file()}
            return cls(read_text(file), eos_token, companions, eos_ids)
        except ValueError as error:
            raise ValueError(f"cannot load the tokenizer {source}: {error}") from error

    def chat_prompt(self, messages: Messages, **template_variables: Any) -> list[int]:
        text = render_chat(self.chat_templates, messages, self.special_tokens | template_variables)
        return list(self.backend.encode(text, add_special_tokens=False).ids)

    def encode(self, text: str) -> list[int]:
        return list(self.backend.encode(text).ids)

    def decode(self, ids: Sequence[int]) -> str:
        return self.backend.decode([token for token in ids if token < self.vocab_size])

    def stream(self, after: Sequence[int] = ()) -> TextStream:
        return _WindowStream(self, after)


def describe_tokenizer(tokenizer: Tokenizer | None) -> tuple[dict[str, Any] | None, dict[str, str]]:
    """Its kind, as JSON, and the text of the files to store beside that."""
    if tokenizer is None:
        return None, {}
    if isinstance(tokenizer, ByteTokenizer):
        return {"type": "bytes"}, {}
    if isinstance(tokenizer, HuggingFaceTokenizer):
        kind = {"type": "huggingface", "eos_token": tokenizer.eos_token, "eos_ids": sorted(tokenizer.eos_ids)}
        return kind, {TOKENIZER_FILE: tokenizer.definition} | tokenizer.companions
    raise ValueError(f"tokenizer is a {type(tokenizer).__name__}; expected ByteTokenizer, HuggingFaceTokenizer or None")


def restore_tokenizer(kind: object, folder: Path) -> Tokenizer | None:
    match kind:
        case None:
            return None
        case {"type": "bytes"}:
            return ByteTokenizer()
        case {"type": "huggingface", "eos_token": str() | None as eos_token, **rest}:
            return HuggingFaceTokenizer.load(folder, eos_token, cast(list[int], rest.get("eos_ids", [])))
    raise ValueError(f"its tokenizer is {kind!r}; expected null, or the type 'bytes' or 'huggingface'")
