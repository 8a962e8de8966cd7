"""However requests are batched, cut, padded and drafted, each gives the bytes of its solo run and of `score`."""

import dataclasses
import random
from functools import partial

import numpy as np
import pytest
import torch
import triton

from megatron_gdp import SamplingParams
from megatron_gdp.inference import Drafter, Drafts, NgramDrafter, step
from megatron_gdp.inference.buckets import Shape
from megatron_gdp.inference.context import Admission
from megatron_gdp.inference.runner import GraphRunner
from megatron_gdp.inference.speculation import Speculation
from megatron_gdp.layers import Attention
from megatron_gdp.models import build_model


def prompt(length, seed=0):
    return random.Random(seed).choices(range(1, 256), k=length)


def requests(lengths, max_tokens):
    prompts = [prompt(length, seed) for seed, length in enumerate(lengths)]
    return prompts, [SamplingParams(max_tokens=count, seed=seed) for seed, count in enumerate(max_tokens)]


def poison(tensor):
    tensor.view(torch.uint8).fill_(0xFF)


@pytest.mark.parametrize("seed", range(6))
def test_random_schedules(make_llm, solo, scripted, device, seed):
    # Each number of drafts compiles kernels of its own, so a GPU runs only none, the default and the most.
    rng, count = random.Random(seed), (3, 3, 7, 7 if device.type == "cuda" else 1, 3, 0)[seed]
    prompts = [prompt(rng.choice([1, 2, 4, 5, 17, 40]), rng.random()) for _ in range(7)]
    params = [
        SamplingParams(
            max_tokens=rng.randint(1, 24),
            temperature=rng.choice([0, 0.7, 1.3]),
            top_k=rng.choice([0, 20]),
            top_p=rng.choice([1, 0.8]),
            stop_token_ids=rng.sample(range(256), 6),
            tempered_logprobs=rng.random() < 0.5,
            seed=index,
        )
        for index in range(len(prompts))
    ]
    wanted = list(map(solo, prompts, params))
    drafter = scripted(count) if count else None
    for completion in wanted if count else []:
        for generated in range(len(completion.token_ids)):
            right = rng.randint(0, count)
            drafter.script(completion, generated, right, rng.randint(0, count - right))
    llm = make_llm(
        drafter=drafter,
        num_speculative_tokens=count,
        max_requests=rng.randint(2, 6),
        max_tokens_per_step=rng.randint(2 * count + 2, 40),
        cuda_graphs=seed != 1,
    )

    # Each request is a stream of its own, which starts at a random step. One more is abandoned on the way.
    streams = {index: llm.stream([prompts[index]], params[index]) for index in range(len(prompts))}
    abandoned = llm.stream([prompt(30)], SamplingParams(seed=15))
    next(abandoned)
    deltas = {index: [] for index in streams}
    while streams:
        index = rng.choice(list(streams))
        deltas[index].append(next(streams[index]))
        if deltas[index][-1].finish_reason:
            del streams[index]
            abandoned.close()

    temperatures = [one.temperature if one.tempered_logprobs else 1 for one in params]
    scores = llm.score([one.prompt_token_ids + one.token_ids for one in wanted], temperatures)
    for pieces, completion, score in zip(deltas.values(), wanted, scores, strict=True):
        assert [token for piece in pieces for token in piece.token_ids] == completion.token_ids
        assert "".join(piece.text for piece in pieces) == completion.text
        assert pieces[-1].finish_reason == completion.finish_reason
        logprobs = torch.tensor([value for piece in pieces for value in piece.logprobs]).view(torch.int32)
        assert torch.equal(logprobs, torch.tensor(completion.logprobs).view(torch.int32))
        assert torch.equal(logprobs, score.detach()[-len(logprobs) :].cpu().view(torch.int32))
    assert count == 0 or 0 < llm.stats.accepted_tokens < llm.stats.drafted_tokens


def test_scripted_drafts_give_the_logits_of_plain_decoding(make_llm, solo, scripted, monkeypatch):
    [tokens], [params] = requests([5], [12])
    drafter, wanted = scripted(), solo(tokens, params)
    for generated, right, wrong in [(1, 3, 0), (5, 0, 0), (6, 0, 3), (7, 2, 1), (10, 0, 0)]:
        drafter.script(wanted, generated, right, wrong)

    def run(**options):
        logits_at = {}

        def spy(logits, positions, **settings):
            logits_at.update(zip(positions.tolist(), logits.view(torch.int16).tolist(), strict=True))
            return sample(logits, positions=positions, **settings)

        monkeypatch.setattr(step, "sample", spy)
        sizes = [len(delta.token_ids) for delta in make_llm(cuda_graphs=False, **options).stream([tokens], params)]
        return sizes, [logits_at[position] for position in range(5, 17)]

    sample = step.sample
    sizes, logits = run(drafter=drafter)
    assert sizes == [1, 4, 1, 1, 3, 1, 1]
    assert logits == run()[1]


def test_one_ends_one_changes_row_and_one_joins(make_llm, solo, scripted, same):
    prompts, params = requests([6, 3, 9], [5, 9, 4])
    drafter, wanted = scripted(), list(map(solo, prompts, params))
    drafter.script(wanted[0], 1, 3)
    drafter.script(wanted[1], 1, 1, 2)
    llm = make_llm(drafter=drafter, max_requests=2)
    same(llm.generate(prompts, params), wanted)
    assert llm.stats.accepted_tokens == 4


def test_free_slots_may_hold_anything(make_llm, solo, same):
    prompts, params = requests([1, 4, 37], [20, 5, 9])
    llm = make_llm(drafter="ngram", max_tokens_per_step=24)
    for tensor in llm.context.tensors():
        poison(tensor)
    same(llm.generate(prompts, params), list(map(solo, prompts, params)))


@pytest.mark.parametrize("count", [0, 3])
def test_padding_touches_no_state_and_gives_zeros(make_llm, own_model, scripted, device, count):
    prompts, params = [prompt(length) for length in (3, 9, 1, 4, 20)], SamplingParams(max_tokens=4, top_k=9, seed=0)
    # Padding rows hold token 0. It becomes NaN, and too unlikely for a request to pick.
    own_model.embedding.word_embeddings.weight.data[0] = torch.nan
    own_model.output_weight.data[0] = 0
    wanted = make_llm(own_model, max_requests=1, cuda_graphs=False).generate(prompts, params)
    mixed = torch.empty(64, 2, 128, device=device)  # what the first GDP layer and the attention layer give

    def clear_gate(module, inputs, projected):
        projected[..., :128].nan_to_num_()  # a NaN gate would hide the recurrence's zeros

    def keep(kind, module, inputs):
        mixed[: len(inputs[0]), kind] = inputs[0].flatten(1)

    own_model.decoder.layers[0].mixer.in_proj.register_forward_hook(clear_gate)
    own_model.decoder.layers[0].mixer.out_proj.register_forward_pre_hook(partial(keep, 0))
    [attention] = [module for module in own_model.modules() if isinstance(module, Attention)]
    attention.linear_proj.register_forward_pre_hook(partial(keep, 1))
    width, drafter = count + 1, scripted() if count else None
    context = make_llm(own_model, drafter=drafter).context
    runner = GraphRunner(own_model, context, Speculation(drafter), 64, graphs=True)
    for slot, index in [(0, 0), (7, 1), *zip(range(1, 6), range(5), strict=True)]:
        length = len(prompts[index])
        context.admit([Admission(slot, np.array(prompts[index]), params, length, length + 4, 0, 0, 0)])
    for tensor in context.states.tensors + context.pages.tensors:
        poison(tensor)
    context.assign_pages([(slot, 0, slot) for slot in range(8)])
    runner.launch([(0, 3), (7, 9)], has_prefill=True)
    idle = [tensor[[0, 6, 7]].view(torch.uint8) for tensor in context.tensors()]

    runner.launch([(slot, len(prompts[slot - 1])) for slot in range(1, 6)], has_prefill=True)
    assert mixed[37:48].view(torch.int32).eq(0).all()
    for _ in range(3):
        runner.launch([(slot, width) for slot in range(1, 6)], has_prefill=False)
        rows = mixed[: 8 * width].view(8, width, -1).view(torch.int32)
        assert rows[:5, 0].ne(0).any() and rows[:5, 1:].eq(0).all() and rows[5:].eq(0).all()
    for before, tensor in zip(idle, context.tensors(), strict=True):
        assert torch.equal(before, tensor[[0, 6, 7]].view(torch.uint8))
    for slot, one in enumerate(wanted, 1):
        assert context.history[slot, len(one.prompt_token_ids) :][:4].tolist() == one.token_ids


def test_warm_up_leaves_live_state_alone(make_llm, model):
    llm = make_llm(drafter="ngram")
    live = llm.stream(*requests([9, 2], [30, 30]))
    next(live)
    before = [tensor.clone().view(torch.uint8) for tensor in llm.context.tensors()]
    runner = GraphRunner(model, llm.context, Speculation(NgramDrafter()), 64, graphs=True)
    for shape in (Shape(8, 32, False), Shape(5, 64, True)):
        runner.warm_up(shape)
    assert all(map(torch.equal, before, (tensor.view(torch.uint8) for tensor in llm.context.tensors())))


def test_one_bucket_serves_prompts_of_other_lengths(make_llm, solo, same):
    llm = make_llm(drafter="ngram")
    for lengths in ([4, 4], [1, 30], [5, 3, 4], [4]):
        prompts, params = requests(lengths, [3] * len(lengths))
        same(llm.generate(prompts, params), list(map(solo, prompts, params)))


def test_an_abandoned_prompt_leaves_no_trace(make_llm, solo, same):
    prompts, params = requests([9, 250], [1, 4])
    llm = make_llm(max_tokens_per_step=64)
    stream = llm.stream(prompts, params)
    assert next(stream).index == 0  # two steps are launched, and the long prompt needs more
    stream.close()
    assert llm.stats.slots_in_use == llm.stats.pages_in_use == 0
    same(llm.generate(prompts[::-1], params[::-1]), list(map(solo, prompts, params))[::-1])


def test_a_long_request_ignores_its_neighbour(make_llm, model, same, device):
    length, sizes = 20_000, {"mamba_num_heads": 1, "mamba_num_groups": 1, "gdp_num_householder": 1}
    if device.type == "cpu":
        sizes |= {"hybrid_layer_pattern": "M*", "num_attention_heads": 1, "num_query_groups": 1, "kv_channels": 16}
        model = build_model(dataclasses.replace(model.model_config, **sizes))
    llm = make_llm(model, max_context=length + 3, max_tokens_per_step=length // 2 + 7, prefix_caching=False)
    params = SamplingParams(max_tokens=3, seed=0)
    wanted = llm.generate([prompt(length)], params)
    for neighbour in (1, 9, 10, 200):
        same(llm.generate([prompt(neighbour), prompt(length)], params)[1:], wanted)


def test_only_the_leading_chain_of_valid_drafts_is_verified(make_llm, solo, scripted, same, device):
    [tokens], [params] = requests([5], [9])
    script, wanted = scripted(), solo(tokens, params)
    script.script(wanted, 1, 3)
    script.script(wanted, 4, 3)
    script.table[0, 5 + 4, 1] = 256
    parents = torch.tensor([-1, 0, 0], device=device)

    class Forked(Drafter):
        def propose(self, history, slots, count):
            return Drafts(script.propose(history, slots, count).tokens, parents.expand(len(slots), -1))

    llm = make_llm(drafter=Forked())
    same(llm.generate([tokens], params), [wanted])
    assert llm.stats.drafted_tokens == llm.stats.accepted_tokens == 2 + 1


@pytest.mark.parametrize("temperature", [0, 1])
def test_with_draft_topk_the_whole_tree_is_verified(make_llm, solo, scripted, same, device, temperature):
    params = SamplingParams(max_tokens=14, temperature=temperature, seed=0, top_logprobs=2, repetition_penalty=1.3)
    script, wanted = scripted(), solo(prompt(56), params)
    for generated in range(1, 13, 4):
        script.script(wanted, generated, 3)
    # The right drafts are nodes 1, 3 and 6, and the others are wrong.
    depths, wrong = torch.tensor([[0, 0, 1, 1, 1, 2, 2], [1, 0, 1, 0, 2, 1, 0]], device=device)
    parents = torch.tensor([-1, -1, 0, 1, 1, 3, 3], device=device)

    class Forked(Drafter):
        def propose(self, history, slots, count):
            tokens = script.propose(history, slots, count).tokens[:, depths]
            return Drafts((tokens + wrong) % 256, parents.expand(len(slots), -1))

    llm = make_llm(drafter=Forked(), num_speculative_tokens=7, draft_topk=2)
    same(llm.generate([prompt(56)], params), [wanted])
    assert llm.stats.accepted_tokens >= 6


def test_a_steady_step_uploads_nothing_and_runs_ahead(make_llm, monkeypatch):
    llm = make_llm()
    stream = llm.stream(*requests([3], [12]))
    next(stream)
    assert llm.stats.steps == 2
    monkeypatch.delattr("megatron_gdp.inference.transfer._staged")
    assert len(list(stream)) == 11
    assert llm.stats.steps == 12


@pytest.mark.gpu
def test_no_compilation_or_synchronisation_after_warm_up(make_llm, monkeypatch):
    llm, rng, compiled = make_llm(drafter="ngram", max_requests=4, max_tokens_per_step=64), random.Random(0), []
    for lengths in ([8], [40], [64], [4, 4], [20, 20], [16] * 4, [200]):
        llm.generate(*requests(lengths, [12] * len(lengths)))
    prompts, params = requests([rng.randint(1, 200) for _ in range(100)], [rng.randint(1, 20) for _ in range(100)])
    params[::5] = [dataclasses.replace(one, n=2) for one in params[::5]]
    prompts[1::5] = prompts[::5]
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **details: compiled.append(details["repr"]))
    torch.cuda.set_sync_debug_mode("error")
    try:
        done = llm.generate(prompts, params)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert compiled == [] and llm.stats.cache_hits and llm.stats.forks
    assert [len(one.token_ids) for one in done] == [one.max_tokens for one in params for _ in range(one.n)]
