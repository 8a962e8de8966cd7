"""What a trial's work is made of, as plain data. The defaults are those of the `800m` preset."""

from typing import Literal, NamedTuple

HIDDEN, FFN, VOCAB = 1024, 4096, 131072
PATTERN = "M-M-M--M-*M-M-M-M--*M-M-M-M-*M--M-M-M-*M-M--M-M-"
ATTENTION = (16, 8, 64)  # heads, groups and their width
TAPS = 4
ACCEPTED = 3  # of a verify step's 4 tokens
HISTORY = 36  # tokens before the step whose output is compared: more than any chunk


class Shape(NamedTuple):
    H: int = 32
    G: int = 8
    K: int = 128
    V: int = 64
    M: int = 3

    @property
    def widths(self) -> list[int]:
        """Of z, of the convolution's input and of the gates' inputs."""
        H, G, K, V, M = self
        return [H * V, M * H * V + (M + 1) * G * K, (M + 1) * H]

    @property
    def state(self) -> int:
        return self.H * self.K * self.V


class Step(NamedTuple):
    """A decode or verify step of one layer. "recurrence" is the core without its convolution."""

    requests: int
    tokens: int
    shape: Shape = Shape()
    scope: Literal["recurrence", "core", "mixer"] = "core"
    graph: bool = True

    @property
    def accepted(self) -> int:
        return min(self.tokens, ACCEPTED)


class Pack(NamedTuple):
    """Whole sequences through one layer."""

    lengths: tuple[int, ...]
    shape: Shape = Shape()


class Engine(NamedTuple):
    """The peer's engine cannot run attention layers without flash-attn, so neither has them."""

    slots: int
    drafts: int = 0
    pattern: str = PATTERN.replace("*", "")
    graphs: int = 4  # the peer's sizes of graph, among them 1 request and all slots; -1 leaves their number to it
    prefill_graphs: bool = False  # the peer's; we always have them
    step_tokens: int = 2304
    context: int = 512


class Load(NamedTuple):
    requests: int
    prompt_tokens: int = 64
    top_p: float | None = None  # sample and report logprobs; None is greedy
    joining: int = 0  # tokens of a prompt that joins each step, and leaves with one new token
