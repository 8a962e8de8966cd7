"""What the scheduler asks of the device for one step."""

from dataclasses import dataclass, field
from typing import NamedTuple

from .context import Admission
from .samples import Request, Sample
from .settings import Extras


class PromptRows(NamedTuple):
    """Rows of a step that give the logprobs of a prompt's tokens after `position`."""

    request: Request
    position: int
    rows: slice


@dataclass(slots=True)
class Schedule:
    # Before the step.
    admissions: list[Admission] = field(default_factory=list)
    new_pages: list[tuple[int, int, int]] = field(default_factory=list)  # slot, index, page
    page_copies: list[tuple[int, int]] = field(default_factory=list)  # source, target
    state_copies: list[tuple[int, int]] = field(default_factory=list)

    # The step: `entries` holds (slot, rows) for each of `samples`.
    samples: list[Sample] = field(default_factory=list)
    entries: list[tuple[int, int]] = field(default_factory=list)
    width: int = 1  # rows of a decoding sample
    decoding: int = 0  # the samples that decode, which come first
    has_prefill: bool = False
    extras: Extras = Extras.NONE
    uses_cache: bool = False  # it reads or writes the prefix cache

    # After it.
    snapshots: dict[int, int] = field(default_factory=dict)  # the slot to copy to each row
    prompt_rows: list[PromptRows] = field(default_factory=list)
