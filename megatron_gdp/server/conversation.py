"""A conversation as token ids, in which only the template can write special tokens."""

import functools
import re
import secrets
from collections.abc import Callable, Mapping
from typing import Any

import tokenizers

from ..models import HuggingFaceTokenizer
from ..models.chat import Messages, render_chat


class ChatEncoder:
    """Special tokens' text in a message is masked while the template runs, so that any in its output is its own.

    Those are then renamed to aliases, which are the only special tokens that a second tokenizer knows. Encoding the
    text in one piece like this keeps every other token as the model's tokenizer would make it.
    """

    def __init__(self, tokenizer: HuggingFaceTokenizer) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.backend.get_added_tokens_decoder()
        self._special = {number: token for number, token in added.items() if token.special}
        texts = sorted((token.content for token in self._special.values()), key=len, reverse=True)
        self._found = re.compile("|".join(map(re.escape, texts)) or "(?!)")
        # Digits pass unchanged through a template's filters and a tokenizer's normalizer.
        secret = f"{secrets.randbits(128):039}"
        self._masks = {text: f"{secret}0{rank:07}" for rank, text in enumerate(texts)}
        self._aliases = {text: f"{secret}1{rank:07}" for rank, text in enumerate(texts)}
        self._masked = re.compile(secret + r"0\d{7}")
        self._texts = {mask: text for text, mask in self._masks.items()}

    def render(self, messages: Messages, variables: Mapping[str, Any]) -> str:
        def mask(values: Mapping[str, Any]) -> dict[str, Any]:
            return {name: _swap(self._found, self._masks, value) for name, value in values.items()}

        tokenizer = self._tokenizer
        masked = [mask(message) for message in messages]
        return render_chat(tokenizer.chat_templates, masked, tokenizer.special_tokens | mask(variables))

    def encode(self, rendered: str) -> list[int]:
        if not self._masked.search(rendered):
            return _encode(self._tokenizer.backend, rendered)
        return self._literal(_swap(self._masked, self._texts, _swap(self._found, self._aliases, rendered)))

    def length(self, rendered: str) -> int:
        return len(_swap(self._masked, self._texts, rendered))

    @functools.cached_property
    def _literal(self) -> Callable[[str], list[int]]:
        backend = tokenizers.Tokenizer.from_str(self._tokenizer.backend.to_str())
        backend.encode_special_tokens = True
        aliases = {
            number: tokenizers.AddedToken(
                self._aliases[token.content], lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized
            )
            for number, token in self._special.items()
        }
        backend.add_tokens(list(aliases.values()))
        real = {backend.token_to_id(alias.content): number for number, alias in aliases.items()}
        unknown = self._tokenizer.special_tokens.get("unk_token", "<unk>")
        forbidden = {number for number, token in self._special.items() if token.content != unknown}

        def encode(text: str) -> list[int]:
            ids = _encode(backend, text)
            if spelled := forbidden.intersection(ids):  # as a unigram model does, which has them among its pieces
                token = self._special[min(spelled)].content
                raise ValueError(f"messages has {token!r}, which this tokenizer cannot read as text; leave it out")
            return [real.get(token, token) for token in ids]

        return encode


def _swap(pattern: re.Pattern[str], table: Mapping[str, str], value: Any) -> Any:
    return pattern.sub(lambda found: table[found[0]], value) if isinstance(value, str) else value


def _encode(backend: tokenizers.Tokenizer, text: str) -> list[int]:
    """Unlike `encode`, the batch methods release the GIL."""
    return backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
