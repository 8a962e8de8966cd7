"""This package's engine, through `LLM`."""

import functools
import time

from megatron_gdp import LLM, SamplingParams
from megatron_gdp.models import build_model

from . import serving
from .inputs import Engine, Load
from .models import model_config
from .timing import Subject


@functools.cache
def _llm(engine: Engine) -> LLM:
    config = model_config(engine.pattern)
    drafting = {"drafter": "mtp", "num_speculative_tokens": engine.drafts, "adaptive_drafts": False}
    return LLM(
        build_model(config.with_drafter("mtp") if engine.drafts else config),
        max_requests=engine.slots,
        max_tokens_per_step=engine.step_tokens,
        max_context=engine.context,
        prefix_caching=False,
        **(drafting if engine.drafts else {}),
    )


def serve(engine: Engine, load: Load, prompts: list[list[int]], tokens: int) -> serving.Served:
    llm = _llm(engine)
    sampling = {"top_p": load.top_p, "seed": 0} if load.top_p else {"temperature": 0.0}
    params, stamps = SamplingParams(max_tokens=tokens, ignore_eos=True, **sampling), [time.perf_counter()]
    made: dict[int, list[int]] = {llm.add_request(prompt, params): [] for prompt in prompts}
    while llm.has_unfinished():
        for delta in llm.step():
            made[delta.index] += delta.token_ids
        stamps.append(time.perf_counter())
    return serving.Served(stamps, list(made.values()))


def step(engine: Engine, load: Load) -> Subject:
    return serving.steps(serve, engine, load)
