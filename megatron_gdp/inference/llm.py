"""The front door: check a caller's arguments, then generate, stream or score."""

import os
import warnings
from collections import deque
from collections.abc import Generator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..models import ByteTokenizer, GDPModel, Tokenizer, build_model, load_checkpoint, preset
from ..models.model import check_model
from ..ops.batch import MAX_STEP
from . import checks, scoring
from .context import MAX_CONTEXT, DynamicInferenceContext
from .drafters import Drafter, NgramDrafter
from .engine import Engine, Stats
from .request import Completion, Delta, Request
from .sampling_params import SamplingParams

Prompts = str | Sequence[str | Sequence[int]]
Params = SamplingParams | Sequence[SamplingParams] | None
LEARNED_DRAFTERS = ("mtp", "eagle", "dspark")


class LLM:
    """Generates from a checkpoint folder or a GDPModel. Use it from one thread.

    No option changes a token or a logprob, except that a request ends when it reaches `max_context`.

    tokenizer: by default the checkpoint's, or bytes for a GDPModel with 256 tokens. Without one there is no text.
    drafter: None, "ngram" or a Drafter. It proposes `num_speculative_tokens` drafts for each request in each step.
    draft_topk: 1, a chain. Trees are not implemented.
    max_requests: how many requests run at once; the others wait. Their state is allocated here.
    max_tokens_per_step: rows in a step. Prompts are cut to fit, and a decoding request takes 1 + its drafts.
    max_context: the most tokens that a prompt and its output may hold together.
    prefix_caching: permission to reuse the work on a shared prefix. Nothing is reused yet, so True only warns.
    cuda_graphs: pad steps to a few shapes and replay each from a CUDA graph. A CPU runs the padded steps as they are.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | GDPModel,
        *,
        tokenizer: Tokenizer | None = None,
        drafter: str | Drafter | None = None,
        num_speculative_tokens: int = 3,
        draft_topk: int = 1,
        max_requests: int = 256,
        max_tokens_per_step: int = 8192,
        max_context: int = 8192,
        prefix_caching: bool | None = None,
        cuda_graphs: bool = True,
    ) -> None:
        drafter = _find_drafter(drafter)
        drafts = checks.integer("num_speculative_tokens", num_speculative_tokens, 0, MAX_STEP - 1)
        if drafter is None or drafts == 0:
            drafter, drafts = None, 0
        if checks.integer("draft_topk", draft_topk, 1) != 1:
            raise checks.refusal("draft_topk", draft_topk, "1, since draft trees are not implemented")
        self._budget = checks.integer("max_tokens_per_step", max_tokens_per_step, 1 + drafts, MAX_CONTEXT)
        slots = min(checks.integer("max_requests", max_requests, 1), self._budget // (1 + drafts))
        max_context = checks.integer("max_context", max_context, 2, MAX_CONTEXT)
        checks.flag("cuda_graphs", cuda_graphs)
        if tokenizer is not None and (isinstance(tokenizer, type) or not isinstance(tokenizer, Tokenizer)):
            raise checks.refusal("tokenizer", tokenizer, "a Tokenizer, such as HuggingFaceTokenizer.load(path)")
        if prefix_caching is not None and checks.flag("prefix_caching", prefix_caching):
            warnings.warn("prefix_caching=True has no effect yet: every prompt is computed in full", stacklevel=2)

        with torch.inference_mode(False):  # tensors made in that mode could not be updated outside it
            self.model, own_tokenizer = _open(model)
            self.context = DynamicInferenceContext(self.model, slots, max_context, 1 + drafts)
            self._engine = Engine(self.model, self.context, drafter, self._budget, cuda_graphs)
        self.tokenizer = own_tokenizer if tokenizer is None else tokenizer

    @classmethod
    def from_preset(cls, name: str, seed: int = 0, **options: Any) -> "LLM":
        """A model with random weights and the byte tokenizer. `options` are those of LLM."""
        model = build_model(preset(name), checks.integer("seed", seed, 0))
        options.setdefault("tokenizer", ByteTokenizer())
        return cls(model, **options)

    @property
    def stats(self) -> Stats:
        return self._engine.stats

    def generate(self, prompts: Prompts, params: Params = None) -> list[Completion]:
        """One Completion for each prompt, in order. `params` is one SamplingParams, or one for each prompt."""
        outbox: deque[Delta] = deque()
        requests = self._requests(prompts, params, outbox)
        token_ids: list[list[int]] = [[] for _ in requests]
        logprobs: list[list[float]] = [[] for _ in requests]
        texts: list[list[str]] = [[] for _ in requests]
        done = {}
        deltas = self._run(requests, outbox)
        try:
            for delta in deltas:
                i = delta.index
                token_ids[i] += delta.token_ids
                logprobs[i] += delta.logprobs
                texts[i].append(delta.text)
                if delta.finish_reason is not None:
                    done[i] = Completion(
                        requests[i].prompt,
                        token_ids[i],
                        logprobs[i],
                        "".join(texts[i]),
                        delta.finish_reason,
                        delta.seed,
                    )
        finally:
            deltas.close()
        return [done[i] for i in range(len(requests))]

    def stream(self, prompts: Prompts, params: Params = None) -> Generator[Delta, None, None]:
        """Like `generate`, but yields each step's tokens as they come. Closing the iterator abandons its requests.

        Calls made while a stream is open share its steps.
        """
        outbox: deque[Delta] = deque()
        return self._run(self._requests(prompts, params, outbox), outbox)

    def score(self, sequences: Prompts, temperature: float | Sequence[float] = 1.0) -> list[Tensor]:
        """For each sequence, the fp32 logprobs of its tokens 1..n-1, from the training forward. Differentiable.

        `temperature`, one or one for each sequence, gives tempered logprobs; 0 counts as 1.
        """
        encoded = self._encode("sequences", sequences)
        temperatures = [
            checks.number("temperature", value, 0, checks.MAX_TEMPERATURE)
            for value in _one_each("temperature", temperature, len(encoded))
        ]
        return scoring.score(self.model, encoded, temperatures, self._budget)

    def _run(self, requests: list[Request], outbox: deque[Delta]) -> Generator[Delta, None, None]:
        unfinished = len(requests)
        try:
            self._engine.add(requests)
            while unfinished:
                if outbox:
                    delta = outbox.popleft()
                    unfinished -= delta.finish_reason is not None
                    yield delta
                elif not self._engine.step():
                    raise RuntimeError("this stream's requests were dropped when another call failed; send them again")
        finally:
            for request in requests:
                request.closed = True

    def _requests(self, prompts: Prompts, params: Params, outbox: deque[Delta]) -> list[Request]:
        encoded, max_context = self._encode("prompts", prompts), self.context.max_context
        each = _one_each("params", SamplingParams() if params is None else params, len(encoded))
        requests = []
        for index, (prompt, wanted) in enumerate(zip(encoded, each, strict=True)):
            if len(prompt) >= max_context:
                raise ValueError(
                    f"prompts[{index}] has {len(prompt)} tokens; expected at most {max_context - 1}, "
                    f"so that one more fits in max_context={max_context}"
                )
            if not isinstance(wanted, SamplingParams):
                raise checks.refusal("params", wanted, "a SamplingParams, or one for each prompt")
            checks.token_ids("stop_token_ids", wanted.stop_token_ids, self.context.vocab_size)
            if wanted.stop and self.tokenizer is None:
                raise checks.refusal("stop", wanted.stop, "stop_token_ids, since this LLM has no tokenizer")
            requests.append(Request(index, prompt, wanted, max_context, self.tokenizer, outbox))
        return requests

    def _encode(self, name: str, prompts: Prompts) -> list[list[int]]:
        expected = "a list of strings or of lists of token ids"
        encoded = []
        for index, prompt in enumerate(
            [prompts] if isinstance(prompts, str) else checks.items(name, prompts, expected)
        ):
            label = f"{name}[{index}]"
            if isinstance(prompt, str):
                if self.tokenizer is None:
                    raise checks.refusal(label, prompt, "token ids, since this LLM has no tokenizer")
                try:
                    prompt.encode()
                except UnicodeEncodeError:
                    raise checks.refusal(label, prompt, "valid Unicode, without lone surrogates") from None
                prompt = self.tokenizer.encode(prompt)
            encoded.append(checks.token_ids(label, prompt, self.context.vocab_size))
            if not encoded[-1]:
                raise ValueError(f"{label} is empty; expected at least one token")
        return encoded


def _one_each(name: str, values: Any, count: int) -> list[Any]:
    plain = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(plain, str) or not isinstance(plain, Sequence):
        return [plain] * count
    if len(plain) != count:
        raise ValueError(f"{name} has {len(plain)} items; expected a single value, or {count}, one for each sequence")
    return list(plain)


def _find_drafter(drafter: object) -> Drafter | None:
    if drafter is None or isinstance(drafter, Drafter):
        return drafter
    if drafter == "ngram":
        return NgramDrafter()
    unbuilt = ", since learned drafters are not implemented" if drafter in LEARNED_DRAFTERS else ""
    raise checks.refusal("drafter", drafter, f"None, 'ngram' or an instance of Drafter{unbuilt}")


def _open(model: object) -> tuple[GDPModel, Tokenizer | None]:
    if isinstance(model, str | os.PathLike):
        return load_checkpoint(model)
    model = check_model(model)
    return model, ByteTokenizer() if model.model_config.vocab_size == ByteTokenizer.vocab_size else None
