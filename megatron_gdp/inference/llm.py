"""The front door: check a caller's arguments, then generate, stream or score."""

import itertools
import os
from collections import deque
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from typing import Any

import torch
from torch import Tensor, nn

from ..layers.drafts import DRAFTERS
from ..models import ByteTokenizer, Tokenizer, build_model, preset
from ..models.chat import Messages
from . import arguments, checks, scoring
from .context import MAX_CONTEXT, DynamicInferenceContext
from .drafters import Drafter
from .engine import Engine
from .peers import SharedSeeds, SharedWatch, open_share
from .request import Completion, Delta
from .samples import Request
from .sampling_params import SamplingParams
from .sizing import size_pools
from .speculation import DraftOptions
from .stats import Stats

Prompt = str | Sequence[int]
Prompts = str | Sequence[Prompt]
Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """Generates from a checkpoint or a GDPModel, bare or in Megatron's wrappers. Use it from one thread.

    No option changes a token or a logprob, except that a request ends when it reaches `max_context`.

    tokenizer: by default the checkpoint's, or bytes for a GDPModel with 256 tokens. Without one there is no text.
    drafter: None, "ngram", a head of the model ("mtp", "eagle" or "dspark"), or a Drafter.
    num_speculative_tokens: the most drafts for each sample in each step.
    draft_topk: 1 verifies a chain. With more, "eagle" and "mtp" draft a tree, and a Drafter's tree is verified whole.
    adaptive_drafts: verify fewer drafts, or none, while load or poor acceptance would make them cost throughput.
    max_requests: how many samples run at once, if their state fits in memory; the others wait.
    max_tokens_per_step: rows in a step. Prompts are cut to fit, and a decoding sample takes 1 + its drafts.
    max_context: the most tokens that a prompt and its output may hold together: 8192, or fewer if the model says.
    prefix_caching: reuse the work on the start of a prompt that an earlier one shared.
    cuda_graphs: pad steps to a few shapes and replay each from a CUDA graph. A CPU runs the padded steps as they are.
    memory_fraction: the most of the free memory that slots, pages and snapshots take.
    kv_cache_tokens, state_snapshots: the size of the page pool and of the snapshot pool, in place of their share.
    tensor_model_parallel_size: ranks that share the weights under torchrun. Each must make the same calls.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | nn.Module,
        *,
        tokenizer: Tokenizer | None = None,
        drafter: str | Drafter | None = None,
        num_speculative_tokens: int = 3,
        draft_topk: int = 1,
        adaptive_drafts: bool = True,
        max_requests: int = 256,
        max_tokens_per_step: int = 8192,
        max_context: int | None = None,
        prefix_caching: bool = True,
        cuda_graphs: bool = True,
        memory_fraction: float = 0.3,
        kv_cache_tokens: int | None = None,
        state_snapshots: int | None = None,
        tensor_model_parallel_size: int | None = None,
    ) -> None:
        drafting = DraftOptions.checked(drafter, num_speculative_tokens, draft_topk, adaptive_drafts)
        drafts = drafting.count
        self._budget = checks.integer("max_tokens_per_step", max_tokens_per_step, 1 + drafts, MAX_CONTEXT)
        max_requests = min(checks.integer("max_requests", max_requests, 1), self._budget // (1 + drafts))
        if max_context is not None:
            max_context = checks.integer("max_context", max_context, 2, MAX_CONTEXT)
        checks.flag("prefix_caching", prefix_caching)
        checks.flag("cuda_graphs", cuda_graphs)
        memory_fraction = checks.number("memory_fraction", memory_fraction, 0, 1)
        if kv_cache_tokens is not None:
            kv_cache_tokens = checks.integer("kv_cache_tokens", kv_cache_tokens, 1, 2**31)
        if state_snapshots is not None:
            state_snapshots = checks.integer("state_snapshots", state_snapshots, 0, 2**20)
        if tokenizer is not None and (isinstance(tokenizer, type) or not isinstance(tokenizer, Tokenizer)):
            raise checks.refusal("tokenizer", tokenizer, "a Tokenizer, such as HuggingFaceTokenizer.load(path)")

        with torch.inference_mode(False):  # weights loaded in that mode could not be scored with gradients
            self.model, own_tokenizer = open_share(model, tensor_model_parallel_size, drafter in DRAFTERS)
        self._seeds = SharedSeeds(self.model) if self.model.is_split else None
        self.tokenizer = own_tokenizer if tokenizer is None else tokenizer
        speculation = drafting.bind(self.model)
        max_context = arguments.context_length(self.model, max_context)
        slots, pages, snapshots = size_pools(
            self.model,
            max_requests=max_requests,
            max_context=max_context,
            max_step=1 + drafts,
            max_rows=self._budget,
            caching=prefix_caching,
            memory_fraction=memory_fraction,
            kv_cache_tokens=kv_cache_tokens,
            state_snapshots=state_snapshots,
            speculation=speculation,
        )
        self.context = DynamicInferenceContext(
            self.model,
            slots,
            max_context,
            1 + drafts,
            pages=pages,
            snapshots=snapshots,
            draft_layers=speculation.layers,
        )
        self._engine = Engine(self.model, self.context, speculation, self._budget, cuda_graphs, prefix_caching)
        if self.model.is_split:
            self._engine.weights = SharedWatch(self.model)
        self._added: dict[int, Request] = {}
        self._outbox: deque[Delta] = deque()
        self._ids = itertools.count()

    @classmethod
    def from_preset(cls, name: str, seed: int = 0, **options: Any) -> "LLM":
        """A model with random weights, any head that the drafter needs, and the byte tokenizer. `options` are LLM's."""
        config, drafter = preset(name), options.get("drafter")
        model = build_model(
            config.with_drafter(drafter) if drafter in DRAFTERS else config, checks.integer("seed", seed, 0)
        )
        options.setdefault("tokenizer", ByteTokenizer())
        return cls(model, **options)

    @property
    def stats(self) -> Stats:
        """A copy, as of now."""
        return self._engine.stats

    def generate(self, prompts: Prompts, params: Params = None) -> list[Completion]:
        """The `n` Completions of the first prompt, then of the second, ... `params` is one, or one for each prompt."""
        requests = self._requests(prompts, params)
        with closing(self._run(requests, caller_runs=False)) as deltas:
            deque(deltas, maxlen=0)
        return [output.completion() for request in requests for output in request.outputs]

    def chat(
        self, messages: Messages | Sequence[Messages], params: Params = None, **template_variables: Any
    ) -> list[Completion]:
        """`generate` the assistant's next turn of a conversation, or of each of several, in the chat template."""
        if self.tokenizer is None:
            raise ValueError("tokenizer is None; chat needs one with a chat template")
        listed = checks.items("messages", messages, "a list of {'role': ..., 'content': ...}, or a list of such lists")
        conversations = listed if listed and not isinstance(listed[0], Mapping | str) else [listed]
        return self.generate([self.tokenizer.chat_prompt(one, **template_variables) for one in conversations], params)

    def stream(self, prompts: Prompts, params: Params = None) -> Generator[Delta, None, None]:
        """Like `generate`, but yields each step's tokens as they come. Closing the iterator abandons its requests.

        Calls made while a stream is open share its steps.
        """
        return self._run(self._requests(prompts, params), caller_runs=True)

    def add_request(self, prompt: Prompt, params: SamplingParams | None = None) -> int:
        """Queue one prompt for `step`, and return the id that its Deltas will have as their `index`."""
        request_id = next(self._ids)
        request = self._request(request_id, "prompt", prompt, params, self._outbox)
        self._added[request_id] = request
        self._engine.add([request])
        return request_id

    def step(self) -> list[Delta]:
        """Launch a step, and return what has arrived for the requests of `add_request`, which may be nothing yet."""
        self._engine.weights.doubt()
        if not self._engine.step():
            self._added.clear()
        deltas = [self._outbox.popleft() for _ in range(len(self._outbox))]
        for delta in deltas:
            if delta.finish_reason and (request := self._added.get(delta.index)) and request.finished:
                del self._added[delta.index]
        return deltas

    def abort(self, request_id: int) -> bool:
        """End a request of `add_request`; the next `step` returns its last Deltas. False if it had ended already."""
        request = self._added.get(checks.integer("request_id", request_id, 0))
        if request is None or request.finished:
            return False
        request.abort()
        return True

    def has_unfinished(self) -> bool:
        """Whether `step` has yet to return the last Delta of some request."""
        return bool(self._added)

    def release(self) -> None:
        """Free the pools, the prefix cache and the graphs. Unfinished requests will resume from their tokens."""
        self._engine.release()

    def reclaim(self) -> None:
        """Allocate the pools again after `release`. The next step would do so by itself."""
        self._engine.reclaim()

    def score(self, sequences: Prompts, temperature: float | Sequence[float] = 1.0) -> list[Tensor]:
        """For each sequence, the fp32 logprobs of its tokens 1..n-1, from the training forward. Differentiable.

        `temperature`, one or one for each sequence, gives tempered logprobs; 0 counts as 1.
        """
        encoded = [
            arguments.encode(f"sequences[{index}]", sequence, self.tokenizer, self.context.vocab_size)
            for index, sequence in enumerate(_listed("sequences", sequences))
        ]
        temperatures = [
            checks.number("temperature", value, 0, checks.MAX_TEMPERATURE)
            for value in arguments.one_each("temperature", temperature, len(encoded))
        ]
        return scoring.score(self.model, encoded, temperatures, self._budget)

    def _run(self, requests: list[Request], caller_runs: bool) -> Generator[Delta, None, None]:
        unfinished, engine = sum(request.params.n for request in requests), self._engine
        dropped = "this stream's requests were dropped when another call failed; send them again"
        try:
            engine.add(requests)
            engine.weights.doubt()
            while unfinished:
                while not requests[0].outbox:
                    if not engine.step():
                        raise RuntimeError(dropped)
                delta = requests[0].outbox.popleft()
                if delta.finish_reason == "abort":
                    raise RuntimeError(dropped)
                unfinished -= delta.finish_reason is not None
                yield delta
                if caller_runs:
                    engine.weights.doubt()
        finally:
            for request in requests:
                request.close()

    def _requests(self, prompts: Prompts, params: Params) -> list[Request]:
        """They share one outbox."""
        listed, outbox = _listed("prompts", prompts), deque[Delta]()
        return [
            self._request(index, f"prompts[{index}]", prompt, wanted, outbox)
            for index, (prompt, wanted) in enumerate(
                zip(listed, arguments.one_each("params", params, len(listed)), strict=True)
            )
        ]

    def _request(self, index: int, name: str, prompt: object, params: object, outbox: deque[Delta]) -> Request:
        token_ids = arguments.encode(name, prompt, self.tokenizer, self.context.vocab_size)
        checked = arguments.check_request(name, len(token_ids), params, self.context, self.tokenizer)
        if self._seeds:
            checked = self._seeds.fill(checked)
        return Request(index, token_ids, checked, self.context.max_context, self.tokenizer, outbox)


def _listed(name: str, prompts: Prompts) -> list[Any]:
    expected = "a list of strings or of lists of token ids"
    return [prompts] if isinstance(prompts, str) else checks.items(name, prompts, expected)
