"""What the device learns of a request: its rows of the slot tables, and the optional work that it adds to a step."""

from enum import IntFlag

from ..ops.sequences import Field, Setting
from .sampling_params import SamplingParams


class Extras(IntFlag):
    """A step does the union of what its requests need, and nothing for a flag that none of them has."""

    NONE = 0
    PENALTIES = 1
    TOP_LOGPROBS = 2
    NOISE = 4  # for a learned drafter, which otherwise takes a plain argmax
    SHARING = 8  # of rows, by the confidence of a learned drafter
    RESTING = 16  # less work: the learned drafter is left out

    @classmethod
    def of(cls, params: SamplingParams) -> "Extras":
        penalized = params.repetition_penalty != 1 or params.presence_penalty != 0 or params.frequency_penalty != 0
        return cls(cls.PENALTIES * penalized | cls.TOP_LOGPROBS * (params.top_logprobs > 0))


def slot_rows(
    params: SamplingParams,
    *,
    prompt_length: int,
    length: int,
    limit: int,
    position: int,
    seed: int,
    sample_index: int,
    vocab_size: int,
) -> tuple[list[int], list[float]]:
    """A slot's rows of the `Field` and `Setting` tables, when its caches hold `position` of its `length` tokens."""
    assert position < length and prompt_length <= length
    fields = {
        Field.LENGTH: length,
        Field.LIMIT: limit,
        Field.POSITION: position,
        Field.SETTLED: position,
        Field.SEED: seed,
        Field.TOP_K: params.top_k if params.top_k < vocab_size else 0,
        Field.SAMPLE_INDEX: sample_index,
        Field.PROMPT_LENGTH: prompt_length,
    }
    settings = {
        Setting.TEMPERATURE: params.temperature,
        Setting.TOP_P: params.top_p,
        Setting.LOGPROB_TEMPERATURE: params.logprob_temperature,
        Setting.MIN_P: params.min_p,
        Setting.REPETITION_PENALTY: params.repetition_penalty,
        Setting.PRESENCE_PENALTY: params.presence_penalty,
        Setting.FREQUENCY_PENALTY: params.frequency_penalty,
    }
    return [fields[column] for column in Field], [settings[column] for column in Setting]
