"""Pages, the prefix cache, preemption, samples of one prompt, and a caller's own loop."""

import dataclasses
from unittest.mock import patch

import pytest
import torch

from megatron_gdp import SamplingParams
from megatron_gdp.inference import sizing, transfer
from megatron_gdp.inference.runner import GraphRunner
from megatron_gdp.inference.scheduler import Scheduler
from megatron_gdp.models import ByteTokenizer

SHORT = SamplingParams(max_tokens=3, seed=0)
PATTERNS = pytest.mark.parametrize("pattern", ["M-*-", "M-", "*-"])


def drain(llm):
    return [delta for _ in iter(llm.has_unfinished, False) for delta in llm.step()]


def test_64_prompts_that_share_1500_tokens_hit_the_cache(make_llm, same, prompt):
    prompts = [prompt(1500) + prompt((400, 1, 9, 40)[min(index, 1 + index % 3)], index + 1) for index in range(64)]
    llm, params = make_llm(max_context=2048), dataclasses.replace(SHORT, max_tokens=1)
    done = [llm.generate([one], params)[0] for one in prompts]
    assert [one.cached_tokens for one in done] == [0, 1024] + [1472] * 62
    assert (llm.stats.cache_hits, llm.stats.cached_tokens) == (63, 1024 + 62 * 1472)
    cold = make_llm(max_context=2048, prefix_caching=False)
    same([done[1], done[-1]], cold.generate([prompts[1], prompts[-1]], params))


@PATTERNS
def test_each_turn_of_a_conversation_continues_the_one_before(make_llm, model_with, same, prompt, pattern):
    warm, cold = (make_llm(model_with(pattern), prefix_caching=on, drafter="ngram") for on in (True, False))
    for tensor in warm.context.tensors():
        tensor.view(torch.uint8).fill_(0xFF)
    tokens = []
    for turn in range(3):
        tokens += prompt(70, turn)
        [done] = warm.generate([tokens], SHORT)
        assert done.cached_tokens == 64 * turn
        same([done], cold.generate([tokens], SHORT))
        tokens += done.token_ids
    assert cold.stats.cache_hits == cold.stats.cached_pages == cold.context.pools.snapshots == 0


def test_a_page_matches_only_after_the_same_pages(make_llm, solo, same, prompt):
    first, second, third = (prompt(64, seed) for seed in range(3))
    llm, prompts = make_llm(), [[*first, *second, 1], [*third, *second, 1], [*second, 1], [*first, *second[:-1], 0, 1]]
    for one in prompts:
        same(llm.generate([one], SHORT), [solo(one, SHORT)])
    assert llm.stats.cache_hits == 0


@pytest.mark.parametrize(("caching", "pieces"), [(False, [23, 127]), (True, [23, 105, 22])])
def test_a_cut_prompt_and_one_aborted_in_prefill_are_resent(make_llm, solo, same, prompt, caching, pieces):
    prompts, llm = [prompt(150, 1), prompt(250, 2)], make_llm(max_tokens_per_step=127, prefix_caching=caching)
    wanted, fillers = [solo(one, SHORT) for one in prompts], [SamplingParams(max_tokens=1)] * 2
    with patch.object(GraphRunner, "launch", autospec=True, side_effect=GraphRunner.launch) as launch:
        same(llm.generate([prompt(52), prompt(52), prompts[0]], [*fillers, SHORT])[2:], wanted[:1])
    assert [call.args[1][-1][1] for call in launch.call_args_list if call.args[2]] == pieces
    request = llm.add_request(prompts[1], SHORT)
    assert llm.step() == [] and llm.stats.pages_in_use == 4
    assert llm.abort(request) and [delta.finish_reason for delta in drain(llm)] == ["abort"]
    for cached in ([128, 0], [128, 192]):
        same(done := llm.generate(prompts, SHORT), wanted)
        assert [one.cached_tokens for one in done] == (cached if caching else [0, 0])


@pytest.mark.parametrize("caching", [False, True])
def test_preemption_twice_once_in_mid_draft(make_llm, solo, scripted, same, prompt, caching):
    prompts = [prompt(60), prompt(58, 1), prompt(56, 2)]
    penalized = {"frequency_penalty": 0.5, "repetition_penalty": 1.2, "prompt_logprobs": True}
    params = [SamplingParams(max_tokens=count, seed=seed, **penalized) for seed, count in enumerate([16, 100, 76])]
    drafter, wanted = scripted(), list(map(solo, prompts, params))
    for done in wanted:
        for generated in range(1, len(done.token_ids)):
            drafter.script(done, generated, 2, 1)
    llm, victims = make_llm(drafter=drafter, kv_cache_tokens=5 * 64, prefix_caching=caching), []

    def spy(scheduler, sample, preempt=Scheduler._preempt):
        victims.append((sample.output.index, sample.awaited, sample.length > len(prompts[2])))
        preempt(scheduler, sample)

    with patch.object(Scheduler, "_preempt", spy):
        same(llm.generate(prompts, params), wanted)
    # Each time, a step that verifies its drafts is under way.
    assert victims == [(2, 1, True)] * 2 and llm.stats.preemptions == 2
    assert llm.stats.pages_in_use == 0


def test_a_request_that_can_never_fit_is_refused_and_the_others_go_on(make_llm, solo, prompt):
    llm, largest = make_llm(kv_cache_tokens=128), dataclasses.replace(SHORT, max_tokens=4)
    first = llm.add_request(prompt(125), largest)
    llm.step()
    with pytest.raises(ValueError, match=r"^prompt has 126 tokens.*max_tokens=4.*kv_cache_tokens=128"):
        llm.add_request(prompt(126), largest)
    with pytest.raises(ValueError, match=r"^prompt has 256 tokens.*max_context=256"):
        llm.add_request(prompt(256))
    with pytest.raises(ValueError, match=r"^prompts\[1\] has 5 tokens.*kv_cache_tokens=128"):
        llm.generate([prompt(1), prompt(5)])
    deltas = drain(llm)
    assert {delta.index for delta in deltas} == {first}
    assert [delta.token_ids[0] for delta in deltas] == solo(prompt(125), largest).token_ids


@PATTERNS
@pytest.mark.parametrize(("slots", "caching"), [(8, True), (2, False)])
def test_samples_share_one_prefill(make_llm, model_with, same, prompt, pattern, slots, caching):
    prompts, params = [prompt(70), prompt(65, 1)], dataclasses.replace(SHORT, n=3, prompt_logprobs=True)
    llm = make_llm(model_with(pattern), max_requests=slots, prefix_caching=caching, drafter="ngram")
    done = llm.generate(prompts, params)
    assert [(one.prompt_token_ids, one.sample_index) for one in done] == [(p, i) for p in prompts for i in range(3)]
    assert llm.stats.prefilled_tokens == 69 + 64 + 6 and len({tuple(one.token_ids) for one in done}) == 6
    same(done, make_llm(model_with(pattern), max_requests=1, prefix_caching=False).generate(prompts, params))


def test_prompt_logprobs_pass_over_a_warm_cache_and_fill_it(make_llm, prompt):
    llm, params = make_llm(max_tokens_per_step=50), dataclasses.replace(SHORT, prompt_logprobs=True)
    [wanted] = llm.score([prompt(140)])
    for _ in range(2):
        [done] = llm.generate([prompt(140)], params)
        assert done.prompt_logprobs == wanted.tolist() and done.cached_tokens == 0
    assert llm.generate([prompt(140)], SHORT)[0].cached_tokens == 128


def test_a_loop_of_ones_own(make_llm, solo):
    llm, params = make_llm(max_requests=2), SamplingParams(max_tokens=9, seed=0)
    assert llm.step() == [] and not llm.has_unfinished()
    running, kept, queued = (llm.add_request(text, params) for text in ("one", "two", "three"))
    deltas = llm.step() + llm.step()
    stats = llm.stats
    assert (stats.running, stats.waiting, stats.slots_in_use, stats.pages_in_use, stats.queued_steps) == (2, 1, 2, 2, 2)
    assert llm.abort(running) and llm.abort(queued) and not llm.abort(running) and not llm.abort(99)
    llm.generate("meanwhile", SHORT)
    deltas += drain(llm)
    tokens = {index: [token for one in deltas if one.index == index for token in one.token_ids] for index in range(3)}
    assert tokens == {running: solo(b"one", params).token_ids[:1], kept: solo(b"two", params).token_ids, queued: []}
    ends = [(delta.index, delta.finish_reason) for delta in deltas if delta.finish_reason]
    assert ends == [(running, "abort"), (queued, "abort"), (kept, "length")]
    assert not llm.abort(kept) and llm.stats.slots_in_use == llm.stats.pages_in_use == 0


def test_a_failed_step_aborts_every_request(make_llm):
    llm = make_llm(max_requests=1)
    ids = [llm.add_request("a", SHORT), llm.add_request("b", SHORT)]
    with patch.object(GraphRunner, "launch", side_effect=MemoryError), pytest.raises(MemoryError):
        llm.step()
    assert [(delta.index, delta.finish_reason) for delta in drain(llm)] == [(index, "abort") for index in ids]


def test_chat_takes_one_conversation_or_several(make_llm, solo, same):
    class Templated(ByteTokenizer):
        def chat_prompt(self, messages, mark=">"):
            return self.encode("".join(message["content"] + mark for message in messages))

    llm, talk = make_llm(tokenizer=Templated()), [{"role": "user", "content": "hi"}]
    same(llm.chat(talk, SHORT), [solo(b"hi>", SHORT)])
    same(llm.chat([talk, talk * 2], SHORT, mark="!"), [solo(b"hi!", SHORT), solo(b"hi!hi!", SHORT)])
    with pytest.raises(ValueError, match=r"^messages is 'hi'"):
        llm.chat("hi")
    with pytest.raises(ValueError, match="template"):
        make_llm().chat(talk)


def test_many_admissions_take_the_copies_of_one(make_llm, prompt):
    def copies(count):
        llm = make_llm(cuda_graphs=False)
        for seed in range(count):
            llm.add_request(prompt(66, seed), SHORT)
        with patch.object(transfer, "_staged", wraps=transfer._staged) as staged:
            llm.step()
        assert llm.stats.cached_snapshots == count
        return staged.call_count

    assert copies(8) == copies(1)


@PATTERNS
def test_pools_fit_the_free_memory_and_what_could_be_used(make_llm, model_with, monkeypatch, recwarn, pattern):
    def context(free, **options):
        monkeypatch.setattr(sizing, "free_memory", lambda device: free)
        monkeypatch.setattr(sizing, "_step_bytes", lambda *limits: (0, 1))
        return make_llm(model_with(pattern), **options).context

    snapshots = 64 * ("M" in pattern)
    assert context(2**40).pools == (8, (8 + 64) * 4, snapshots)
    assert context(2**40, prefix_caching=False).pools == (8, 8 * 4, 0)
    tight = context(2**23, max_requests=4096)
    assert 0.2 * 2**23 < tight.nbytes <= 0.3 * 2**23 and 1 < tight.max_requests < 4096
    assert context(2**23, memory_fraction=0).pools.pages >= 4  # one request of max_context
    chosen = context(2**40, kv_cache_tokens=65, state_snapshots=3).pools
    assert (chosen.pages == 2, chosen.snapshots == 3) == ("*" in pattern, "M" in pattern)


@pytest.mark.gpu
def test_pools_that_cannot_fit_are_named(make_llm):
    with pytest.raises(ValueError, match=r"kv_cache_tokens=2147483648 .* GiB; expected at most"):
        make_llm(kv_cache_tokens=2**31)
