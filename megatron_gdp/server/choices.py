"""An answer's JSON. A whole answer is built like a stream's chunks, from all its pieces at once."""

import math
import secrets
import time
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

from .messages import Opening, Piece, Setup, Tops
from .prompts import Prompt
from .schema import Body
from .spelling import Offsets, Spelling

type Json = dict[str, Any]

IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity


def _number(logprob: float) -> float | None:
    """JSON has neither infinities nor NaN."""
    return logprob if math.isfinite(logprob) else IMPOSSIBLE if logprob < 0 else None


class Choice:
    """One sample of one prompt."""

    def __init__(self, index: int, prompt: Prompt, body: Body, setup: Setup, spelling: Spelling) -> None:
        self._index, self._prompt, self._body, self._spelling = index, prompt, body, spelling
        self._tokenizer = setup.tokenizer
        self._offsets: Offsets | None = None
        self._silent, self._scored = body.token_limit == 0, body.top_count is not None
        self._first = True
        self.tokens = self.cached_tokens = 0

    def render(self, pieces: Sequence[Piece]) -> Json | None:
        """What consecutive pieces add, or None if it is nothing that the client sees."""
        body, prompt, first = self._body, self._prompt, self._first
        _, _, id_lists, texts, logprobs, tops, reasons, openings = zip(*pieces, strict=True)
        ids, text, reason = list(chain.from_iterable(id_lists)), "".join(texts), reasons[-1]
        if self._silent:  # the engine has to pick one token
            ids, text, reason, logprobs, tops = [], "", "length", (), ()
        self._first = False
        self.tokens += len(ids)
        if not (first or text or reason or self._scored or body.return_token_ids):
            return None
        choice: Json = {"index": self._index}
        if not body.chat:
            choice["text"] = prompt.echo + text if first else text
        elif body.stream:
            choice["delta"] = {"content": text}
        else:
            choice["message"] = {"role": "assistant", "content": text}
        choice["logprobs"], choice["finish_reason"] = None, reason
        if self._scored:
            values = list(chain.from_iterable(logprobs))
            ranked = list(chain.from_iterable(tops)) or [{}] * len(ids)
            if body.chat:
                choice["logprobs"] = {"content": list(map(self._chat_entry, ids, values, ranked))}
            else:
                choice["logprobs"] = self._columns(ids, values, ranked, openings[0] if first else None)
        if body.return_token_ids:
            choice["token_ids"] = ids
        if first:
            self.cached_tokens = openings[0][0] if openings[0] else 0
            choice["seed"] = prompt.params.seed
            if body.return_token_ids:
                choice["prompt_token_ids"] = prompt.token_ids
        return choice

    def _entry(self, token: int, logprob: float) -> Json:
        name, raw = self._spelling[token]
        return {"token": name, "logprob": _number(logprob), "bytes": raw}

    def _chat_entry(self, token: int, logprob: float, top: Mapping[int, float]) -> Json:
        return self._entry(token, logprob) | {"top_logprobs": [self._entry(*item) for item in top.items()]}

    def _columns(self, ids: list[int], logprobs: list[float], tops: Tops, opening: Opening | None) -> Json:
        prompt = self._prompt
        if self._offsets is None:
            self._offsets = Offsets(self._tokenizer, prompt.token_ids, len(prompt.echo))
        offsets, unscored = self._offsets.extend(ids), []
        if opening and opening[1] is not None:
            before, tops_before = opening[1], opening[2]
            ids, offsets, unscored = prompt.token_ids + ids, prompt.offsets + offsets, [None]
            logprobs, tops = before + logprobs, (tops_before or [{}] * len(before)) + tops
        return {
            "tokens": [self._spelling[token][0] for token in ids],
            "token_logprobs": [*unscored, *map(_number, logprobs)],
            "top_logprobs": [*unscored, *map(self._named, ids[len(unscored) :], logprobs, tops)],
            "text_offset": offsets,
        }

    def _named(self, token: int, logprob: float, top: Mapping[int, float]) -> Json:
        """The most likely tokens and the picked one. Of two with one name, the more likely stays."""
        named: Json = {}
        for candidate, value in (*top.items(), (token, logprob)):
            named.setdefault(self._spelling[candidate][0], _number(value))
        return named


class Answer:
    def __init__(self, body: Body, prompts: list[Prompt], setup: Setup, spelling: Spelling) -> None:
        self._prompts, self._n = prompts, body.n
        self._choices = [
            Choice(index, prompts[index // body.n], body, setup, spelling) for index in range(len(prompts) * body.n)
        ]
        kind = "text_completion" if not body.chat else "chat.completion.chunk" if body.stream else "chat.completion"
        self.id = f"{'chatcmpl' if body.chat else 'cmpl'}-{secrets.token_hex(12)}"
        self.head: Json = {"id": self.id, "object": kind, "created": int(time.time()), "model": setup.name}

    def choices(self, pieces: list[Piece], prompt_of: Mapping[int, int]) -> list[Json]:
        """One item for each choice that the pieces add to."""
        groups: dict[int, list[Piece]] = {}
        for piece in pieces:
            groups.setdefault(prompt_of[piece[0]] * self._n + piece[1], []).append(piece)
        return [choice for index in sorted(groups) if (choice := self._choices[index].render(groups[index]))]

    def roles(self) -> list[Json]:
        """What opens a chat's stream. OpenAI's client would count logprobs in a choice's first chunk twice."""
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [{"index": index} | opening for index in range(len(self._choices))]

    def usage(self) -> Json:
        prompt = sum(len(prompt.token_ids) for prompt in self._prompts)
        completion = sum(choice.tokens for choice in self._choices)
        cached = sum(choice.cached_tokens for choice in self._choices[:: self._n])
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
