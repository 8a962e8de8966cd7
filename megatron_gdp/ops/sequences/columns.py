"""The tables' column numbers as constants that a kernel can read."""

import triton.language as tl

from ..batch import Column
from .tables import Field, Plan, Result, Setting

FIELDS = tl.constexpr(len(Field))
FIELD_LENGTH, FIELD_LIMIT, FIELD_POSITION, FIELD_SETTLED, FIELD_SEED, FIELD_TOP_K, FIELD_SAMPLE, FIELD_PROMPT = (
    tl.constexpr(column.value) for column in Field
)
SETTINGS = tl.constexpr(len(Setting))
TEMPERATURE, TOP_P, LOGPROB_TEMPERATURE, MIN_P, REPETITION_PENALTY, PRESENCE_PENALTY, FREQUENCY_PENALTY = (
    tl.constexpr(column.value) for column in Setting
)
PLAN_COLUMNS = tl.constexpr(len(Plan))
PLAN_SLOT, PLAN_START, PLAN_ROWS = (tl.constexpr(column.value) for column in Plan)
SEGMENT_COLUMNS = tl.constexpr(len(Column))
START, COUNT, SLOT, POSITION, SETTLED, CONFIRMED = (tl.constexpr(column.value) for column in Column)
EMITTED, DRAFTED, TOKENS = (tl.constexpr(column.value) for column in Result)
