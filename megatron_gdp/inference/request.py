"""A request as the host sees it, and what a caller gets back."""

from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor

from ..models import Tokenizer
from .results import Picks, TopLogprobs, decode_logprobs, decode_top
from .sampling_params import SamplingParams
from .text import OutputText

FinishReason = Literal["stop", "length", "abort"]


@dataclass(frozen=True)
class Completion:
    """`token_ids` ends with the token that stopped it. `text` leaves out a stop token and ends before a stop string."""

    prompt_token_ids: list[int]
    token_ids: list[int]
    logprobs: list[float]  # each holds an fp32 value exactly
    text: str
    finish_reason: FinishReason
    seed: int
    sample_index: int = 0
    top_logprobs: list[TopLogprobs] | None = None  # one for each of token_ids
    prompt_logprobs: list[float] | None = None  # of the prompt's tokens after the first
    prompt_top_logprobs: list[TopLogprobs] | None = None
    cached_tokens: int = field(default=0, compare=False)  # prompt tokens that came from the prefix cache


@dataclass(slots=True)
class Delta:
    """What one step added to the completion of `prompts[index]`, or of the request whose id is `index`.

    The first one has the prompt's logprobs, and the last one a `finish_reason`.
    """

    index: int
    token_ids: list[int]
    logprobs: list[float]
    text: str
    finish_reason: FinishReason | None
    seed: int
    sample_index: int = 0
    top_logprobs: list[TopLogprobs] | None = None
    prompt_logprobs: list[float] | None = None
    prompt_top_logprobs: list[TopLogprobs] | None = None
    cached_tokens: int = field(default=0, compare=False)


class PromptLogprobs:
    """Gathers a prompt's logprobs as its pieces are computed. The samples of one prompt share one."""

    def __init__(self, params: SamplingParams) -> None:
        self.logprobs: list[float] = []
        self.top_logprobs: list[TopLogprobs] | None = [] if params.top_logprobs else None

    def receive(self, position: int, table: Tensor) -> None:
        """Keep a downloaded `row_logprobs` table of the rows from `position` on. A piece may come more than once."""
        assert position <= len(self.logprobs), "a piece of the prompt was skipped"
        logprobs, top = decode_logprobs(table)
        rows = slice(position, position + len(logprobs))
        self.logprobs[rows] = logprobs
        if self.top_logprobs is not None:
            self.top_logprobs[rows] = top


class Output:
    """One sample of one prompt: gathers the tokens of each step, and decides where they end."""

    def __init__(
        self,
        index: int,
        prompt: list[int],
        params: SamplingParams,
        tokenizer: Tokenizer | None,
        *,
        seed: int,
        max_tokens: int,
        sample_index: int = 0,
        prompt_logprobs: PromptLogprobs | None = None,
    ) -> None:
        self.index, self.prompt, self.params = index, prompt, params
        self.seed, self.max_tokens, self.sample_index = seed, max_tokens, sample_index
        self.prompt_logprobs = prompt_logprobs
        self.cached_tokens = 0
        self.token_ids: list[int] = []
        self.finish_reason: FinishReason | None = None
        self._logprobs: list[float] = []
        self._top_logprobs: list[TopLogprobs] | None = [] if params.top_logprobs else None
        self._pieces: list[str] = []
        self._text = None if tokenizer is None else OutputText(tokenizer.stream(prompt), params.stop)
        self._stop_ids = set(params.stop_token_ids)
        if tokenizer is not None and not params.ignore_eos:
            self._stop_ids |= tokenizer.eos_ids

    def receive(self, picks: Picks) -> Delta:
        """Keep a step's tokens up to the one that ends the output."""
        assert self.finish_reason is None
        kept, text, room = 0, "", self.max_tokens - len(self.token_ids)
        reason: FinishReason | None = None
        for token in picks.token_ids:
            kept += 1
            stopped = token in self._stop_ids
            if not stopped and self._text is not None:
                text += self._text.step(token)
                stopped = self._text.stopped
            if stopped or kept == room:
                reason = "stop" if stopped else "length"
                break
        top = None
        if self._top_logprobs is not None:
            assert picks.top is not None, "the step ran without this request's Extras"
            top = decode_top(picks.top[:kept, :, : self.params.top_logprobs])
            self._top_logprobs += top
        return self._extend(picks.token_ids[:kept], picks.logprobs[:kept], top, text, reason)

    def abort(self) -> Delta:
        """End the output where it is."""
        assert self.finish_reason is None
        return self._extend([], [], None if self._top_logprobs is None else [], "", "abort")

    def completion(self) -> Completion:
        assert self.finish_reason is not None
        return Completion(
            list(self.prompt),
            self.token_ids,
            self._logprobs,
            "".join(self._pieces),
            self.finish_reason,
            self.seed,
            self.sample_index,
            self._top_logprobs,
            *self._prompt_report(),
            self.cached_tokens,
        )

    def _extend(
        self,
        token_ids: list[int],
        logprobs: list[float],
        top: list[TopLogprobs] | None,
        text: str,
        reason: FinishReason | None,
    ) -> Delta:
        if reason is not None and self._text is not None:
            text += self._text.flush()
            reason = "stop" if self._text.stopped and reason == "length" else reason
        report = (None, None) if self.token_ids else self._prompt_report()
        self.token_ids += token_ids
        self._logprobs += logprobs
        self._pieces.append(text)
        self.finish_reason = reason
        return Delta(
            self.index,
            token_ids,
            logprobs,
            text,
            reason,
            self.seed,
            self.sample_index,
            top,
            *report,
            self.cached_tokens,
        )

    def _prompt_report(self) -> tuple[list[float] | None, list[TopLogprobs] | None]:
        source = self.prompt_logprobs
        if source is None:
            return None, None
        return list(source.logprobs), None if source.top_logprobs is None else list(source.top_logprobs)
