"""Equal output cannot reveal a broken drafter, so these tests also read the drafts."""

import dataclasses
import functools
import math
from collections import defaultdict

import pytest
import torch

from megatron_gdp import LLM, SamplingParams
from megatron_gdp.inference import step as device_step
from megatron_gdp.inference.drafters import recurrent
from megatron_gdp.inference.drafters.learned import LearnedDrafter
from megatron_gdp.inference.runner import GraphRunner
from megatron_gdp.layers.drafts import DRAFTERS
from megatron_gdp.models import build_model, preset
from megatron_gdp.ops import logprobs
from megatron_gdp.ops.batch import Column
from megatron_gdp.ops.drafting import share_rows
from megatron_gdp.ops.sampling import stages
from megatron_gdp.ops.sequences import Field, Result
from tests.unit_tests.inference.whole_sequence_drafts import WholeSequenceDrafts

COUNT = 3
GREEDY = SamplingParams(max_tokens=8, temperature=0, seed=0)
SAMPLED = SamplingParams(max_tokens=8, temperature=1.5, top_k=6, top_p=0.95, min_p=0.02, seed=1)
KINDS = [("mtp", 1), ("eagle", 1), ("eagle", 2), ("dspark", 1)]


@torch.no_grad()
def new_model(name="tiny", **changes):
    """Its likeliest token is always one of the first four, so that random heads are often right."""
    config = dataclasses.replace(preset(name), init_method_std=0.1, **changes)
    model = build_model(functools.reduce(type(config).with_drafter, DRAFTERS, config))
    for weight in (model.output_weight, model.dspark.markov_proj.weight):
        weight[2:4], weight[4:] = -weight[:2], 0
    model.output_weight.mul_(3)
    return model


shared_model = functools.cache(new_model)


def fixed(model, drafter=None, topk=1, **options):
    options = {"num_speculative_tokens": COUNT, "adaptive_drafts": False, "max_requests": 8} | options
    return LLM(model, drafter=drafter, draft_topk=topk, max_context=256, **options)


@pytest.fixture
def drafts(monkeypatch, device):
    """What steps left for the next, as WholeSequenceDrafts gives it, by seed, sample index and length."""
    seen, traces = defaultdict(list), torch.zeros(16, 7, device=device)
    launch, pick, grow_tree = GraphRunner.launch, LearnedDrafter._pick, recurrent.grow_tree

    def traced_pick(drafter, logits, step, depth):
        traces[: len(logits), depth] = logits[:, 0]
        return pick(drafter, logits, step, depth)

    def traced_growth(*arguments):
        scores = (frontier := grow_tree(*arguments)).tree.scores
        traces[: len(scores), : scores.shape[1]] = scores
        return frontier

    def watched(runner, entries, *arguments):
        results, context = launch(runner, entries, *arguments), runner._context
        tokens, parents, _ = context.drafts
        for entry, (slot, _) in enumerate(entries if tokens.numel() else ()):
            row = context.fields[slot].tolist()
            if results.table[entry, Result.EMITTED] and row[Field.LENGTH] + 1 < row[Field.LIMIT]:
                made = tokens[slot].tolist(), parents[slot].tolist(), traces[entry, : tokens.shape[1]].tolist()
                seen[row[Field.SEED], row[Field.SAMPLE_INDEX], row[Field.LENGTH]].append(made)
        return results

    monkeypatch.setattr(LearnedDrafter, "_pick", traced_pick)
    monkeypatch.setattr(recurrent, "grow_tree", traced_growth)
    monkeypatch.setattr(GraphRunner, "launch", watched)
    return seen


def check_against_whole_sequences(drafts, model, name, topk, done, params, count=COUNT):
    by_seed = {one.seed: one for one in params}
    for one in done:
        wanted = WholeSequenceDrafts(model, name, count, topk, one, by_seed[one.seed])
        lengths = [length for *sample, length in drafts if sample == [one.seed, one.sample_index]]
        assert lengths
        for length in lengths:
            made = drafts[one.seed, one.sample_index, length]
            assert made == [wanted(length)] * len(made), f"seed {one.seed} at length {length}"


def accepted_paths(drafts, done):
    """The nodes that each step accepted, as far as a later step shows it."""
    for one in done:
        sequence = one.prompt_token_ids + one.token_ids
        for length in range(len(sequence)):
            for tokens, parents, _ in drafts.get((one.seed, one.sample_index, length), ())[:1]:
                path = [-1]
                for node, (token, parent) in enumerate(zip(tokens, parents, strict=True)):
                    if parent == path[-1] and [token] == sequence[length + len(path) - 1 :][:1]:
                        path.append(node)
                if (one.seed, one.sample_index, length + len(path)) in drafts:
                    yield path[1:]


@pytest.fixture(scope="module")
def crowd(prompt):
    """Prompts that share a page with and without the token after it, and some that grow into a second page."""
    page = prompt(64)
    prompts = [[*page, 1, 2], prompt(3, 3), prompt(55, 1), prompt(56, 2), [*page, 1, 3, 3], [*page, 2]]
    params = [
        SAMPLED,
        dataclasses.replace(GREEDY, max_tokens=14, repetition_penalty=4),
        dataclasses.replace(GREEDY, max_tokens=13, frequency_penalty=0.5),
        dataclasses.replace(SAMPLED, max_tokens=12, top_logprobs=2),
        dataclasses.replace(SAMPLED, n=2),
        dataclasses.replace(SAMPLED, top_k=0, top_p=1, min_p=0, temperature=3),
    ]
    return prompts, [dataclasses.replace(one, seed=seed) for seed, one in enumerate(params)]


@pytest.fixture(scope="module")
def plain(crowd):
    return functools.cache(lambda name: fixed(shared_model(name), prefix_caching=False).generate(*crowd))


@pytest.mark.parametrize(("name", "topk"), KINDS)
@pytest.mark.parametrize("size", ["tiny", "tiny-mhc"])
def test_output_and_drafts_are_the_same_alone_and_under_load(size, name, topk, crowd, plain, drafts, same):
    model, wanted = shared_model(size), plain(size)
    alone = fixed(model, name, topk, max_requests=1, prefix_caching=False, cuda_graphs=False)
    same(alone.generate(*(values[:2] for values in crowd)), wanted[:2])
    loaded = fixed(model, name, topk, kv_cache_tokens=6 * 64, max_tokens_per_step=128)
    done = loaded.generate(*crowd)
    same(done, wanted)

    stats = loaded.stats
    assert stats.preemptions and stats.forks and stats.drafted_tokens > stats.accepted_tokens > 0
    # Only DSpark's page does not depend on the token after it.
    assert done[4].cached_tokens == 64 and (name == "dspark" or done[6].cached_tokens == 0)
    check_against_whole_sequences(drafts, model, name, topk, done, crowd[1])
    greedy = [one for one in done if crowd[1][one.seed].temperature == 0]
    # A GPU draws other weights, with which either half alone might be unlucky.
    for part in [done] if model.output_weight.is_cuda else [greedy, [one for one in done if one not in greedy]]:
        paths = list(accepted_paths(drafts, part))
        assert any(paths) and (topk == 1 or any(path != list(range(len(path))) for path in paths))


@pytest.mark.parametrize(("name", "topk", "pattern"), [("mtp", 3, "M-M-*-"), ("eagle", 1, "M-"), ("dspark", 1, "*-")])
def test_seven_drafts_on_any_kind_of_model(name, topk, pattern, prompt, drafts, same):
    model, prompts, params = shared_model(hybrid_layer_pattern=pattern), [prompt(5), prompt(62)], [GREEDY, SAMPLED]
    done = fixed(model, name, topk, num_speculative_tokens=7).generate(prompts, params)
    same(done, fixed(model).generate(prompts, params))
    check_against_whole_sequences(drafts, model, name, topk, done, params, count=7)


@pytest.mark.parametrize("stale", [Column.POSITION, Column.SLOT])
def test_a_description_that_goes_stale_between_passes_is_caught(stale, prompt, drafts, same, monkeypatch):
    follow_step = device_step.follow_step

    def planted(*arguments):
        following = follow_step(*arguments)
        column = following.ahead[:, :, stale]
        # Later passes keep the first one's positions, or take every row for the first request's.
        column.copy_((column[:1] if stale == Column.POSITION else column[:, :1]).clone())
        return following

    model, prompts, params = shared_model("tiny"), [prompt(2), prompt(3, 1)], [GREEDY, SAMPLED]
    monkeypatch.setattr(device_step, "follow_step", planted)
    done = fixed(model, "eagle").generate(prompts, params)
    same(done, fixed(model).generate(prompts, params))
    with pytest.raises(AssertionError, match="at length"):
        check_against_whole_sequences(drafts, model, "eagle", 1, done, params)


@pytest.mark.parametrize(("name", "topk"), KINDS)
def test_a_changing_budget_only_truncates_drafts(name, topk, prompt, drafts, same):
    model, prompts = shared_model("tiny-mhc" if name == "mtp" else "tiny"), [prompt(4 + n, n) for n in range(5)]
    params = [dataclasses.replace([GREEDY, SAMPLED][seed % 2], seed=seed, max_tokens=12) for seed in range(5)]
    llm = fixed(model, name, topk, adaptive_drafts=True)
    deltas, tokens = llm.stream(prompts, params), defaultdict(list)
    llm._engine._pace.width, llm._engine._pace.due = 1, lambda samples: False
    for delta in deltas:
        llm._engine._pace.width = [1, 1, 2, 2, 4, 4][llm.stats.steps % 6]
        tokens[delta.index] += zip(delta.token_ids, delta.logprobs, strict=True)
    done = fixed(model).generate(prompts, params)
    assert [tokens[one.seed] for one in done] == [list(zip(one.token_ids, one.logprobs, strict=True)) for one in done]

    whole = [WholeSequenceDrafts(model, name, COUNT, topk, one, params[one.seed]) for one in done[:2]]
    counts = set()
    for (seed, _, length), [(made, _, _)] in drafts.items():
        counts.add(count := COUNT - made.count(-1))
        assert seed >= 2 or count == 0 or made[:count] == whole[seed](length)[0][:count]
    assert {0, COUNT} <= counts and llm.stats.accepted_tokens


@pytest.mark.parametrize("name", DRAFTERS)
def test_a_rest_leaves_the_head_out_and_spoils_no_later_draft(name, prompt, drafts, same):
    model, page, params = shared_model("tiny"), prompt(66), GREEDY
    llm = fixed(model, name, adaptive_drafts=True)
    pace = llm._engine._pace
    pace.resting, pace._rest, pace.width, pace.due = True, 100, 1, lambda samples: False
    caches = [llm.context.caches[layer.layer_number] for layer in model.draft_head(name).attentions()]
    stream = llm.stream([page], params)
    tokens = next(stream).token_ids
    prefilled = [tensor.clone() for cache in caches for tensor in cache.tensors()]
    tokens += [token for delta in stream for token in delta.token_ids]
    for before, after in zip(prefilled, (tensor for cache in caches for tensor in cache.tensors()), strict=True):
        assert torch.equal(before.view(torch.uint8), after.view(torch.uint8))
    assert tokens == fixed(model).generate([page], params)[0].token_ids and llm.stats.drafted_tokens == 0

    pace.resting, pace.width = False, 1 + COUNT
    drafts.clear()
    done = llm.generate([page], SAMPLED)
    same(done, fixed(model).generate([page], SAMPLED))
    assert done[0].cached_tokens == 64
    check_against_whole_sequences(drafts, model, name, 1, done, [SAMPLED])


def test_rows_go_to_the_drafts_that_are_likeliest_to_be_accepted(device):
    confidences = torch.tensor([[0.9, 0.9, 0.9], [0.5, 1, 1], [0.75, 0.1, 1], [math.nan, 1, 1]], device=device)
    plan = torch.tensor([[slot, 0, 2] for slot in (1, 0, 3, 2, -1)], dtype=torch.int32, device=device)
    assert share_rows(plan, confidences, 10, 3).tolist() == [[1, 0, 2], [0, 2, 4], [3, 6, 1], [2, 7, 2], [-1, 9, 1]]


@pytest.mark.parametrize("waiting", [0, 1])
def test_confidence_shortens_verification_while_samples_wait(waiting, prompt, same, monkeypatch):
    model, prompts = shared_model("tiny"), [prompt(4, seed) for seed in range(4 + waiting)]
    llm, verified, launch = fixed(model, "dspark", adaptive_drafts=True, max_requests=4), [], GraphRunner.launch
    llm._engine._pace.width, llm._engine._pace.due = 2, lambda samples: False
    params = dataclasses.replace(SAMPLED, max_tokens=18)
    wanted = fixed(model).generate(prompts, params)

    def watched(runner, entries, has_prefill, *arguments):
        before = llm.context.drafts.confidences[[slot for slot, _ in entries]].cumprod(1)
        results = launch(runner, entries, has_prefill, *arguments)
        verified.append((before, results.table[:, Result.DRAFTED].clone()))
        return results

    monkeypatch.setattr(GraphRunner, "launch", watched)
    same(llm.generate(prompts, params), wanted)
    for survival, drafted in verified[1:5]:
        best = survival.flatten().argsort(descending=True, stable=True)[:4]
        assert drafted.tolist() == ((best // COUNT).bincount(minlength=4).tolist() if waiting else [1] * 4)
    assert any(len(set(drafted.tolist())) > 1 for _, drafted in verified[1:5]) == waiting


@pytest.mark.parametrize("params", [GREEDY, SAMPLED])
def test_only_a_tree_runs_a_softmax_for_its_drafts(params, monkeypatch):
    softmaxes = []

    def count(module, name, counts=lambda *arguments: True):
        function = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a: softmaxes.append(counts(*a)) or function(*a))

    count(logprobs.reference, "merge_blocks")
    count(logprobs.op, "_normalize")
    count(stages, "_draw", lambda *arguments: arguments[-1] is not None)
    for topk in (1, 2):
        softmaxes.clear()
        llm = fixed(shared_model("tiny"), "eagle", topk, cuda_graphs=False)
        llm.generate([[1, 2]], dataclasses.replace(params, max_tokens=3))
        assert (sum(softmaxes) == llm.stats.steps) == (topk == 1)


@pytest.mark.parametrize(("name", "topk"), KINDS)
@pytest.mark.parametrize("value", [0, math.nan])
def test_tied_and_nan_draft_logits_give_the_lowest_ids(name, topk, value, drafts, same):
    model = new_model(vocab_size=250)
    with torch.no_grad():
        model.output_weight[250:] = 100  # padding
        for parameter in model.draft_head(name).parameters():
            parameter.fill_(value)
    params = dataclasses.replace(GREEDY, max_tokens=4)
    same(fixed(model, name, topk).generate([[5, 6]], params), fixed(model).generate([[5, 6]], params))
    wanted = ([0, 0, 0], [-1, 0, 1]) if topk == 1 else ([0, 1, 0], [-1, -1, 0])
    assert drafts and all(made[:2] == wanted for [made] in drafts.values())


@pytest.mark.parametrize("name", ["eagle", "dspark"])
def test_drafts_follow_a_release_and_an_update_of_the_head(name, prompt, drafts, same):
    model, prompts = new_model(), [prompt(70)]
    llm = fixed(model, name)
    wanted = llm.generate(prompts, SAMPLED)
    with torch.no_grad():
        model.draft_head(name).fc.weight.neg_()
    drafts.clear()
    stream = llm.stream(prompts, SAMPLED)
    tokens = next(stream).token_ids
    llm.release()
    assert llm.context.nbytes == 0
    assert tokens + [token for delta in stream for token in delta.token_ids] == wanted[0].token_ids
    assert llm.stats.weight_updates == 1
    check_against_whole_sequences(drafts, model, name, 1, wanted, [SAMPLED])


def test_only_the_chosen_head_has_a_cache():
    model = shared_model("tiny")
    target = set(fixed(model).context.caches)
    assert fixed(model, "ngram").context.nbytes == fixed(build_model(preset("tiny")), "ngram").context.nbytes
    for name in DRAFTERS:
        own = {layer.layer_number for layer in model.draft_head(name).attentions()}
        assert set(fixed(model, name).context.caches) - target == own


def test_only_mtp_keeps_the_final_streams(monkeypatch):
    model, kept = shared_model("tiny-mhc"), {}
    for name in ("mtp", "dspark"):
        llm = fixed(model, name)
        monkeypatch.setattr(llm._engine._learned, "follow", lambda step, name=name: kept.update({name: step.features}))
        llm.generate([[1]], SamplingParams(max_tokens=1))
    assert kept["mtp"].streams is not None and kept["dspark"].streams is None


@pytest.mark.parametrize("name", DRAFTERS)
def test_a_preset_gets_the_head_and_a_model_without_it_says_how_to_train_it(name, same):
    bare = LLM.from_preset("tiny", max_requests=1)
    llm, params = LLM.from_preset("tiny", drafter=name, max_requests=1), dataclasses.replace(SAMPLED, max_tokens=3)
    same(llm.generate("a", params), bare.generate("a", params))
    assert llm.model.model_config.drafters == (name,)
    with pytest.raises(ValueError, match=f"megatron_gdp.training .* --drafters {name}"):
        LLM(bare.model, drafter=name)


def test_options_that_dspark_cannot_serve_are_named():
    with pytest.raises(ValueError, match=r"^num_speculative_tokens is 3; expected at most 2"):
        fixed(new_model(dspark_taps=(1,), dspark_num_layers=1, dspark_block_size=2), "dspark")
    with pytest.raises(ValueError, match=r"^draft_topk is 2; expected 1 with drafter='dspark'"):
        fixed(shared_model("tiny"), "dspark", 2)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "topk"), KINDS)
def test_a_step_is_one_graph_and_never_waits(name, topk, prompt, monkeypatch):
    llm, prompts = fixed(shared_model("tiny-mhc"), name, topk), [prompt(5), prompt(9)]
    wanted, before, replays, replay = llm.generate(prompts, SAMPLED), llm.stats.steps, [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    monkeypatch.delattr(device_step.DeviceStep, "_lay_out")
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert llm.generate(prompts, SAMPLED) == wanted
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(replays) == llm.stats.steps - before
