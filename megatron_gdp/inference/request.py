"""A request as the host sees it, and what a caller gets back."""

import secrets
from collections import deque
from dataclasses import dataclass
from typing import Literal

from ..models import Tokenizer
from .sampling_params import SamplingParams
from .text import OutputText

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Completion:
    """`token_ids` ends with the token that stopped it. `text` leaves out a stop token and ends before a stop string."""

    prompt_token_ids: list[int]
    token_ids: list[int]
    logprobs: list[float]  # each holds an fp32 value exactly
    text: str
    finish_reason: FinishReason
    seed: int


@dataclass(slots=True)
class Delta:
    """What one step added to the completion of `prompts[index]`. The last one has a `finish_reason`."""

    index: int
    token_ids: list[int]
    logprobs: list[float]
    text: str
    finish_reason: FinishReason | None
    seed: int


class Request:
    """Turns the tokens of each step into a Delta in `outbox`, and decides where the output ends."""

    def __init__(
        self,
        index: int,
        prompt: list[int],
        params: SamplingParams,
        max_context: int,
        tokenizer: Tokenizer | None,
        outbox: deque[Delta],
    ) -> None:
        self.index, self.prompt, self.params = index, prompt, params
        self.seed = secrets.randbits(63) if params.seed is None else params.seed
        self.max_tokens = min(params.max_tokens, max_context - len(prompt))
        self.emitted = 0
        self.closed = False  # finished or abandoned: the scheduler drops it, and steps under way are ignored
        self.unscheduled = len(prompt)  # prompt tokens that no step has taken
        self.awaited = 0  # steps under way that will give it at least one token each
        self._outbox = outbox
        self._text = None if tokenizer is None else OutputText(tokenizer.stream(prompt), params.stop)
        self._stop_ids = set(params.stop_token_ids)
        if tokenizer is not None and tokenizer.eos_id is not None and not params.ignore_eos:
            self._stop_ids.add(tokenizer.eos_id)

    def receive(self, token_ids: list[int], logprobs: list[float]) -> int:
        """Keep a step's tokens up to the one that ends the request, and return how many that is."""
        kept, text = 0, ""
        reason: FinishReason | None = None
        for token in token_ids:
            kept += 1
            stopped = token in self._stop_ids
            if not stopped and self._text is not None:
                text += self._text.step(token)
                stopped = self._text.stopped
            if stopped or self.emitted + kept == self.max_tokens:
                reason = "stop" if stopped else "length"
                break
        self.emitted += kept
        if reason is not None:
            self.closed = True
            if self._text is not None:
                text += self._text.flush()
                reason = "stop" if self._text.stopped else reason
        self._outbox.append(Delta(self.index, token_ids[:kept], logprobs[:kept], text, reason, self.seed))
        return kept
