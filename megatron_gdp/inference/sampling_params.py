"""What a request asks for."""

from collections.abc import Collection, Set
from dataclasses import dataclass
from typing import Any

from . import checks

MAX_TOP_LOGPROBS = 20
MAX_SAMPLES = 2**16


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to pick tokens and when to stop. A bad value is refused here, by name."""

    max_tokens: int = 128
    n: int = 1  # samples for each prompt
    temperature: float = 1.0  # 0 takes the most likely token
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0  # 1 keeps every token that top_k kept
    min_p: float = 0.0  # drop tokens less likely than this share of the most likely one
    repetition_penalty: float = 1.0  # scales down the logits of tokens in the prompt or the output
    presence_penalty: float = 0.0  # taken from the logits of tokens in the output
    frequency_penalty: float = 0.0  # likewise, once for each occurrence
    seed: int | None = None  # None draws one, which the result reports
    stop: str | Collection[str] = ()
    stop_token_ids: Collection[int] = ()
    ignore_eos: bool = False  # go on past the tokenizer's end-of-text tokens
    tempered_logprobs: bool = False  # report logprobs at `temperature` instead of the model's own
    top_logprobs: int = 0  # also report this many of the most likely tokens at each position
    prompt_logprobs: bool = False  # also report on the prompt's tokens after the first

    def __post_init__(self) -> None:
        checked = {
            "max_tokens": checks.integer("max_tokens", self.max_tokens, 1),
            "n": checks.integer("n", self.n, 1, MAX_SAMPLES),
            "temperature": checks.number("temperature", self.temperature, 0, checks.MAX_TEMPERATURE),
            "top_k": checks.integer("top_k", self.top_k, 0),
            "top_p": checks.number("top_p", self.top_p, 0, 1),
            "min_p": checks.number("min_p", self.min_p, 0, 1),
            "repetition_penalty": checks.number("repetition_penalty", self.repetition_penalty, 0.01, 100),
            "presence_penalty": checks.number("presence_penalty", self.presence_penalty, -2, 2),
            "frequency_penalty": checks.number("frequency_penalty", self.frequency_penalty, -2, 2),
            "seed": None if self.seed is None else checks.integer("seed", self.seed, 0),
            "stop": _stop_strings([self.stop] if isinstance(self.stop, str) else self.stop),
            "stop_token_ids": tuple(
                checks.integer(f"stop_token_ids[{index}]", token, 0)
                for index, token in enumerate(_members("stop_token_ids", self.stop_token_ids, "a list of token ids"))
            ),
            "ignore_eos": checks.flag("ignore_eos", self.ignore_eos),
            "tempered_logprobs": checks.flag("tempered_logprobs", self.tempered_logprobs),
            "top_logprobs": checks.integer("top_logprobs", self.top_logprobs, 0, MAX_TOP_LOGPROBS),
            "prompt_logprobs": checks.flag("prompt_logprobs", self.prompt_logprobs),
        }
        if self.top_p == 0:
            raise checks.refusal("top_p", self.top_p, "more than 0; 1 keeps every token")
        vars(self).update(checked)

    @property
    def logprob_temperature(self) -> float:
        return self.temperature if self.tempered_logprobs else 1.0


def _members(name: str, values: object, expected: str) -> list[Any]:
    return list(values) if isinstance(values, Set) else checks.items(name, values, expected)


def _stop_strings(values: object) -> tuple[str, ...]:
    strings = _members("stop", values, "a string or a list of strings")
    for index, string in enumerate(strings):
        if not isinstance(string, str) or not string:
            raise checks.refusal(f"stop[{index}]", string, "a string that is not empty")
    return tuple(strings)
