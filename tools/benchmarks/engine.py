"""Wall time of a greedy decode step through `LLM`."""

import dataclasses
import functools
import time

import torch

from megatron_gdp import LLM, SamplingParams
from megatron_gdp.models import build_model, preset

from .inputs import PATTERN, prompts
from .timing import Measurement, summarize

SHORT, LONG = 8, 108


@functools.cache
def _engine() -> LLM:
    """The peer's engine cannot run the attention layers without flash-attn, so neither has them."""
    model = build_model(dataclasses.replace(preset("800m"), hybrid_layer_pattern=PATTERN))
    return LLM(model, max_requests=32, max_tokens_per_step=2048, max_context=512, prefix_caching=False)


def step(requests: int) -> Measurement:
    """The difference between a long and a short generation leaves out the prefill."""
    llm, batch = _engine(), prompts(requests)

    def microseconds(tokens: int) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        done = llm.generate(batch, SamplingParams(max_tokens=tokens, temperature=0.0, ignore_eos=True))
        elapsed = time.perf_counter() - start
        assert [len(completion.token_ids) for completion in done] == [tokens] * requests
        return 1e6 * elapsed

    microseconds(SHORT)
    return summarize([(microseconds(LONG) - microseconds(SHORT)) / (LONG - SHORT) for _ in range(5)]) | {"graph": True}
