"""What the scheduler knows about a request, and about each of its samples."""

import secrets
from collections import deque
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ..models import Tokenizer
from ..ops.attention import PAGE_TOKENS
from .prefix_cache import Claim, Node
from .request import Delta, Output, PromptLogprobs
from .results import Picks
from .sampling_params import SamplingParams
from .settings import Extras


class Request:
    """A prompt and its `params.n` samples, whose Deltas go to `outbox`."""

    def __init__(
        self,
        index: int,
        prompt: list[int],
        params: SamplingParams,
        max_context: int,
        tokenizer: Tokenizer | None,
        outbox: deque[Delta],
    ) -> None:
        self.prompt, self.params, self.outbox = prompt, params, outbox
        self.tokens = np.array(prompt, dtype=np.int32)
        self.limit = min(len(prompt) + params.max_tokens, max_context)
        self.extras = Extras.of(params)
        self.logprobs = PromptLogprobs(params) if params.prompt_logprobs else None
        self.cacheable = len(prompt) > PAGE_TOKENS
        seed = secrets.randbits(63) if params.seed is None else params.seed
        self.outputs = [
            Output(
                index,
                prompt,
                params,
                tokenizer,
                seed=seed,
                max_tokens=self.limit - len(prompt),
                sample_index=sample_index,
                prompt_logprobs=self.logprobs,
            )
            for sample_index in range(params.n)
        ]
        self.begin()

    def begin(self) -> None:
        """Forget all scheduling. There must be no output yet."""
        self.samples = [Sample(self, output, len(self.prompt)) for output in self.outputs]
        self.leader: Sample | None = None  # prefills all but the last token, and waits there for the others to copy it
        self.scored = 0 if self.logprobs else len(self.prompt) - 1  # rows that need no prompt logprob any more

    def close(self) -> None:
        """Only sets flags, since the collector may close an abandoned stream in the middle of a step."""
        for sample in self.samples:
            sample.closed = True

    def abort(self) -> None:
        self.close()
        self.outbox.extend([output.abort() for output in self.outputs if output.finish_reason is None])

    @property
    def finished(self) -> bool:
        return all(output.finish_reason for output in self.outputs)


@dataclass(eq=False, slots=True)
class Sample:
    """It waits, gets a slot, starts (with pages and state), prefills and decodes. Preemption undoes the start."""

    request: Request
    output: Output
    length: int  # of the prompt and the output that has reached the host
    closed: bool = False  # the scheduler drops it, and steps under way are ignored
    awaited: int = 0  # steps under way that will give it at least one token each
    slot: int = -1
    started: bool = False
    decoding: bool = False
    preempted: bool = False  # ever
    position: int = 0  # how far the steps so far take its prefill
    pages: list[int] = field(default_factory=list)
    room: int = 0  # the length that it can reach without another page
    claim: Claim | None = None
    awaits: Node | None = None  # a prefix that another sample is computing
    lacks: int = 0  # the pages that had to be available when it last failed to start

    def receive(self, picks: Picks) -> int:
        """Pass on a step's tokens up to the one that ends the output, and return how many that is."""
        delta = self.output.receive(picks)
        self.request.outbox.append(delta)
        self.awaited -= 1
        self.length += len(delta.token_ids)
        self.closed |= delta.finish_reason is not None
        return len(delta.token_ids)

    @property
    def tokens(self) -> NDArray[np.int32]:
        output = self.output.token_ids
        return np.append(self.request.tokens, np.array(output, dtype=np.int32)) if output else self.request.tokens

    @property
    def fresh(self) -> bool:
        """Whether it has nothing but the prompt, and so could start as a copy of the leader."""
        return not (self.started or self.closed or self.awaited or self.output.token_ids)
