"""An LLM over a model that is being trained."""

import gc
import weakref
from unittest.mock import patch

import pytest
import torch
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.transformer.module import Float16Module

from megatron_gdp import SamplingParams
from megatron_gdp.inference.runner import GraphRunner
from megatron_gdp.models import build_model
from megatron_gdp.ops.fingerprint import Fingerprint
from megatron_gdp.training.ranks import join_job

SHORT, LONG = SamplingParams(max_tokens=3, seed=0), SamplingParams(max_tokens=20, seed=0)


def update(model):
    """Swap two rows of a weight: that keeps its sum, its norm and its version. A second call undoes it."""
    weight = model.decoder.layers[0].mixer.out_proj.weight.data
    weight[[0, 1]] = weight[[1, 0]]


def tokens_and_logprobs(llm, request):
    deltas = [delta for _ in iter(llm.has_unfinished, False) for delta in llm.step() if delta.index == request]
    return [token for one in deltas for token in one.token_ids], [value for one in deltas for value in one.logprobs]


@pytest.fixture
def fresh(make_llm, own_model):
    """The results of a new engine on the weights as they are now."""
    return lambda *requests: make_llm(own_model, prefix_caching=False, max_context=512).generate(*requests)


@pytest.mark.parametrize("in_place", [True, False])
def test_new_weights_need_no_new_engine(make_llm, own_model, fresh, same, prompt, in_place):
    llm, prompts = make_llm(own_model, drafter="ngram"), [prompt(70), prompt(2)]
    before = llm.generate(prompts, SHORT)
    assert llm.generate(prompts, SHORT)[0].cached_tokens == 64
    if not in_place:
        for parameter in own_model.parameters():
            parameter.data = parameter.data.clone()
    update(own_model)
    wanted = fresh(prompts, SHORT)
    assert wanted != before
    with patch.object(GraphRunner, "drop_graphs", autospec=True, side_effect=GraphRunner.drop_graphs) as dropped:
        for cached in (0, 64):
            same(done := llm.generate(prompts, SHORT), wanted)
            assert done[0].cached_tokens == cached
    assert (llm.stats.weight_updates, dropped.call_count) == (1, not in_place)


@pytest.mark.parametrize("queued", [False, True])
def test_an_update_beside_a_running_request_reaches_the_next(make_llm, own_model, fresh, prompt, queued):
    llm = make_llm(own_model, max_requests=1 if queued else 2)
    llm.add_request(prompt(70), LONG)
    request = llm.add_request(prompt(70), SHORT) if queued else None
    for _ in range(4):
        llm.step()
    update(own_model)
    request = request if queued else llm.add_request(prompt(70), SHORT)
    [wanted] = fresh([prompt(70)], SHORT)
    assert tokens_and_logprobs(llm, request) == (wanted.token_ids, wanted.logprobs)
    assert llm.stats.weight_updates == 1 and llm.stats.slots_in_use == llm.stats.pages_in_use == 0


@pytest.mark.parametrize("undone", [False, True])
def test_a_prefill_across_an_update_leaves_nothing_in_the_cache(make_llm, own_model, fresh, same, prompt, undone):
    llm = make_llm(own_model, max_tokens_per_step=64)
    request = llm.add_request(prompt(200), SHORT)
    llm.step()
    update(own_model)
    llm.step()
    if undone:
        update(own_model)
    [wanted] = fresh([prompt(200)], SHORT)
    assert tokens_and_logprobs(llm, request) == (wanted.token_ids, wanted.logprobs)
    same(llm.generate([prompt(200)], SHORT), [wanted])


def test_a_request_that_resumes_across_an_update_adds_no_mixed_page(make_llm, own_model, fresh, same, prompt):
    llm = make_llm(own_model, max_tokens_per_step=64, max_context=512)
    request = llm.add_request(prompt(330), LONG)
    while not llm.step():
        pass
    llm.release()
    llm.step()
    update(own_model)
    tokens_and_logprobs(llm, request)
    assert llm.stats.cached_pages == 0
    llm.generate([prompt(200)], SHORT)
    same(llm.generate([prompt(330)], SHORT), fresh([prompt(330)], SHORT))


def test_a_stream_sees_an_update_between_two_of_its_deltas(make_llm, own_model, fresh, prompt):
    stream = make_llm(own_model, max_requests=1).stream([prompt(70)] * 2, [LONG, SHORT])
    next(stream)
    update(own_model)
    assert [delta.logprobs[0] for delta in stream if delta.index] == fresh([prompt(70)], SHORT)[0].logprobs


def test_requests_end_though_the_weights_change_at_every_step(make_llm, own_model, prompt):
    llm = make_llm(own_model, max_tokens_per_step=64)
    llm.add_request(prompt(200), SHORT)
    for _ in range(12):
        llm.step()
        update(own_model)
    assert not llm.has_unfinished()


def test_the_weights_are_read_only_when_the_cache_is_in_play(make_llm, prompt):
    with patch.object(Fingerprint, "__call__", autospec=True, side_effect=Fingerprint.__call__) as reads:
        make_llm(prefix_caching=False).generate([prompt(70)], SHORT)
        llm = make_llm(max_requests=1)
        llm.generate([prompt(64)], SHORT)
        assert reads.call_count == 0
        llm.generate([prompt(70, seed) for seed in range(3)], SHORT)
        assert reads.call_count == 1
        list(llm.stream([prompt(70)], LONG))
        assert reads.call_count == 2


def test_released_requests_go_on_under_the_new_weights(make_llm, own_model, fresh, prompt):
    llm, before = make_llm(own_model, drafter="ngram"), []
    request, held = llm.add_request(prompt(70), LONG), llm.context.nbytes
    for _ in range(4):
        before += llm.step()
    pools = [weakref.ref(arena.words.untyped_storage()) for arena in (llm.context.states, llm.context.pages)]
    llm.release()
    llm.release()
    assert llm.context.nbytes == 0 and [pool() for pool in pools] == [None, None]
    assert llm.stats.cached_pages == llm.stats.pages_in_use == 0
    update(own_model)
    before += llm.step()
    tokens, logprobs = tokens_and_logprobs(llm, request)
    [score] = llm.score([prompt(70) + [token for delta in before for token in delta.token_ids] + tokens])
    assert len(tokens) > 10 and logprobs == score[-len(tokens) :].tolist() and llm.context.nbytes == held


def test_only_work_takes_the_pools_back(make_llm, solo, same):
    llm = make_llm()
    llm.release()
    llm.score(["abc"])
    assert llm.step() == [] and llm.context.nbytes == 0
    with torch.inference_mode():
        llm.reclaim()
    assert llm.context.nbytes > 0
    same(llm.generate("a", SHORT), [solo(b"a", SHORT)])


def test_a_dropped_llm_frees_its_pools_without_the_collector(make_llm, prompt):
    llm = make_llm(cuda_graphs=False)
    llm.generate([prompt(70)], SHORT)
    context = weakref.ref(llm.context)
    del llm
    assert context() is None


@pytest.mark.gpu
def test_release_returns_the_memory_of_pools_and_graphs(make_llm, prompt):
    make_llm(cuda_graphs=False).generate([prompt(70)], SHORT)
    gc.collect()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    llm = make_llm(max_requests=64, max_context=8192)
    llm.generate([prompt(8000)], SHORT)
    assert torch.cuda.memory_reserved() > before + 2**27
    llm.release()
    assert torch.cuda.memory_reserved() <= before + 2**24


def test_an_update_through_megatrons_flat_buffer_is_noticed(make_llm, model, same, prompt):
    with join_job() as groups:
        trained = build_model(model.model_config, groups=groups)
        settings = DistributedDataParallelConfig(grad_reduce_in_fp32=True, use_distributed_optimizer=True)
        wrapped = DistributedDataParallel(trained.config, settings, Float16Module(trained.config, trained))
    llm = make_llm(wrapped)
    before = llm.generate([prompt(70)], SHORT)
    for buffer in wrapped.buffers:
        buffer.param_data.mul_(1.25)
    after = llm.generate([prompt(70)], SHORT)
    assert llm.model is trained and after != before
    same(after, make_llm(trained).generate([prompt(70)], SHORT))
