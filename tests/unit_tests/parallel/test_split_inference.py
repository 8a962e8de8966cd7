import dataclasses
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from megatron_gdp import LLM, SamplingParams
from megatron_gdp.inference import sizing
from megatron_gdp.models import ByteTokenizer, build_model, load_checkpoint, preset, save_checkpoint
from megatron_gdp.models.groups import tensor_parallel_groups
from megatron_gdp.server import Server, ServerOptions

CONFIG = dataclasses.replace(preset("tiny"), hybrid_layer_pattern="M*-", share_embeddings_and_output_weights=True)
OPTIONS = {"max_requests": 2, "max_context": 256, "max_tokens_per_step": 64, "drafter": "ngram"}
PROMPTS = ["ab" * 35, "x", "a third, which waits"]


def sample(folder):
    whole = LLM(folder, **OPTIONS, cuda_graphs=False)
    with mock.patch.object(sizing, "free_memory", lambda _: 2**26 << 4 * dist.get_rank()):
        split = LLM(folder, **OPTIONS, tensor_model_parallel_size=2)
    assert len(split.model.output_weight) == 128
    params = SamplingParams(max_tokens=5, temperature=1.0, top_logprobs=2)
    ours = split.generate(PROMPTS, params)
    theirs = whole.generate(PROMPTS, [dataclasses.replace(params, seed=one.seed) for one in ours])
    assert ours == theirs
    # Each samples what the other's training forward gives.
    sequences = [[*prompt.encode(), *one.token_ids] for prompt, one in zip(PROMPTS, ours, strict=True)]
    for trainer in (whole, split):
        for scores, one in zip(trainer.score(sequences), ours, strict=True):
            assert scores[-len(one.token_ids) :].tolist() == list(one.logprobs)
    # Each notices a change in the other's weights, and so forgets the same prefixes.
    if dist.get_rank() == 1:
        split.model.decoder.layers[0].mixer.in_proj.weight.data.mul_(2)
    split.generate(PROMPTS[0], SamplingParams(max_tokens=1))
    assert split.stats.weight_updates == 1
    [done] = split.generate("a prompt", SamplingParams(max_tokens=1, prompt_logprobs=True))
    assert done.prompt_logprobs == split.score("a prompt")[0].tolist()
    with pytest.raises(ValueError, match="eagle draft head"):
        LLM(folder, drafter="eagle", tensor_model_parallel_size=2)
    with pytest.raises(ValueError, match="tensor_model_parallel_size is 1"):
        LLM(split.model, tensor_model_parallel_size=1)
    with pytest.raises(ValueError, match="a server runs on one rank"), Server(ServerOptions(port=0)) as server:
        server.run(split, "model")
    save_checkpoint(split.model, None, folder.with_name("again"))
    again, _ = load_checkpoint(folder.with_name("again"), tensor_parallel_groups(2))
    assert all(map(torch.equal, again.parameters(), split.model.parameters())) and again.is_split
    dist.destroy_process_group()
    return [one.seed for one in ours], split.context.pools


def test_two_ranks_sample_and_score_as_one_does_on_one_schedule(on_ranks, tmp_path):
    save_checkpoint(build_model(CONFIG.with_drafter("eagle")), ByteTokenizer(), tmp_path / "model")
    first, second = on_ranks(2, sample, tmp_path / "model")
    assert first == second and len(set(first[0])) == len(PROMPTS)


def test_a_size_without_its_ranks_is_refused():
    with pytest.raises(ValueError, match="tensor_model_parallel_size is 2, and there are 1 rank"):
        LLM(build_model(CONFIG), tensor_model_parallel_size=2)
