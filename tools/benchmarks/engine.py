"""This package's engine, through `LLM`."""

import functools
import time

from megatron_gdp import LLM, SamplingParams

from . import serving
from .inputs import prompts
from .models import model_config, our_model
from .sizes import Engine, Load


@functools.cache
def _llm(engine: Engine) -> LLM:
    config = model_config(engine.pattern)
    drafting = {"drafter": "mtp", "num_speculative_tokens": engine.drafts, "adaptive_drafts": False}
    return LLM(
        our_model(config.with_drafter("mtp") if engine.drafts else config),
        max_requests=engine.slots,
        max_tokens_per_step=engine.step_tokens,
        max_context=engine.context,
        prefix_caching=False,
        **(drafting if engine.drafts else {}),
    )


def serve(engine: Engine, load: Load, batch: list[list[int]], tokens: int) -> serving.Served:
    llm, [newcomer] = _llm(engine), prompts(1, load.joining)
    sampling = {"top_p": load.top_p, "seed": 0} if load.top_p else {"temperature": 0.0}
    params, stamps = SamplingParams(max_tokens=tokens, ignore_eos=True, **sampling), [time.perf_counter()]
    made: dict[int, list[int]] = {llm.add_request(prompt, params): [] for prompt in batch}
    while llm.has_unfinished():
        if newcomer and len(stamps) < tokens:
            llm.add_request(newcomer, SamplingParams(max_tokens=1, temperature=0.0))
        for delta in llm.step():
            made.get(delta.index, []).extend(delta.token_ids)
        stamps.append(time.perf_counter())
    return serving.Served(stamps, list(made.values()))


step, first_token = functools.partial(serving.step, serve), functools.partial(serving.first_token, serve)
