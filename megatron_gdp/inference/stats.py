"""What an engine has done, and what it holds."""

from dataclasses import dataclass


@dataclass
class Stats:
    # Counts since the engine was made.
    steps: int = 0
    request_steps: int = 0  # one for each sample in each step that gave it a token
    drafted_tokens: int = 0  # drafts that were verified
    accepted_tokens: int = 0  # drafts that each saved their sample a step
    prompt_tokens: int = 0  # of the samples that started, except those that copied another's prefill
    cached_tokens: int = 0  # those of prompt_tokens that came from the prefix cache
    cache_hits: int = 0  # prompts that had any
    forks: int = 0  # samples that copied another's prefill
    prefilled_tokens: int = 0  # rows of prefill, also after preemption
    preemptions: int = 0
    queued_steps: int = 0  # one for each sample in each step that it spent waiting to start or resume
    weight_updates: int = 0  # those that were noticed, and emptied the prefix cache

    # The present.
    draft_budget: int = 0  # drafts for each decoding sample
    running: int = 0
    waiting: int = 0
    slots_in_use: int = 0
    pages_in_use: int = 0
    cached_pages: int = 0  # in use or not
    cached_snapshots: int = 0

    @property
    def generated_tokens(self) -> int:
        return self.request_steps + self.accepted_tokens

    @property
    def accepted_per_step(self) -> float:
        return self.accepted_tokens / max(self.request_steps, 1)

    @property
    def cache_hit_rate(self) -> float:
        return self.cached_tokens / max(self.prompt_tokens, 1)
