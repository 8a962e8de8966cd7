"""Each kind of parallelism against one rank: the forward byte for byte, and gradients within rounding."""

import collections
import dataclasses
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.pipeline_parallel import get_forward_backward_func

from megatron_gdp import LLM
from megatron_gdp.layers import GDPMixer
from megatron_gdp.models import build_model, preset
from megatron_gdp.models.groups import lone_groups
from megatron_gdp.models.model import split_model
from megatron_gdp.models.shards import copy_shards
from megatron_gdp.ops.batch import Batch
from megatron_gdp.specs import gdp_stack_spec
from megatron_gdp.training.ranks import join_job

SMALL = dataclasses.replace(
    preset("tiny"),
    hybrid_layer_pattern="M*-",
    vocab_size=250,
    mamba_num_heads=8,
    mamba_num_groups=4,
    gdp_num_householder=3,
    num_attention_heads=8,
    num_query_groups=4,
    qk_layernorm=True,
    attention_output_gate=True,
)
MODELS = {
    "plain": SMALL,
    "tied": dataclasses.replace(
        SMALL, share_embeddings_and_output_weights=True, norm_per_head=True, shared_head_norm=True
    ),
    "mhc": dataclasses.replace(SMALL, enable_mhc_connections=True, mhc_sinkhorn_iterations=2),
}
SIZES = {"tp": "tensor_model_parallel_size", "cp": "context_parallel_size", "pp": "pipeline_model_parallel_size"}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def sizes(kinds):
    return {name: 2 for kind, name in SIZES.items() if kind in kinds}


def ranks(kinds):
    return 2 ** len(sizes(kinds))


def packing(offsets):
    longest = {"max_seqlen_q": 48, "max_seqlen_kv": 48}
    return offsets and PackedSeqParams("thd", torch.tensor(offsets, device=DEVICE).int(), **longest)


def same_bytes(ours, theirs):
    return torch.equal(*(tensor.detach().contiguous().view(torch.uint8) for tensor in (ours, theirs)))


def scatter_norms(model):
    """Weights that start as ones would hide a rank that took another's."""
    for weight in model.parameters():
        if getattr(weight, "is_rmsnorm_weight", False):
            weight.data.uniform_(0.5, 1.5)
    return model


def assert_gradients(whole, part, found):
    """Spoils the weights: the expected gradients are split as they were."""
    for weight in whole.parameters():
        weight.data.copy_(weight.grad)
    copy_shards(whole, part)
    pairs = collections.defaultdict(list)
    for name, expected in part.named_parameters():
        # Those of the hyper-connections' scalars and biases are sums that nearly cancel, so they count as one.
        gate = expected.dim() == 1 and ("hyper" in name or "hc_head" in name)
        pairs["gates" if gate else name].append(torch.stack([found[name], expected.float()]).flatten(1))
    for name, listed in pairs.items():
        ours, expected = torch.cat(listed, 1)
        assert (ours - expected).norm() < (0.1 if name == "gates" else 0.02) * expected.norm(), name


def compare_models(kinds, name):
    with join_job(**sizes(kinds)) as groups:
        torch.manual_seed(0)
        whole = scatter_norms(build_model(MODELS[name]))
        part = split_model(whole, groups, sequence_parallel="sp" in kinds)
        part.config.calculate_per_token_loss = True
        wrapped = DistributedDataParallel(
            part.config, DistributedDataParallelConfig(grad_reduce_in_fp32=True), part, pg_collection=groups
        )

        def own(tensor):
            return tensor.chunk(groups.cp.size(), 1)[groups.cp.rank()]

        def step(batches, model):
            tokens, labels, packed = next(batches)
            output = model(own(tokens), labels=own(labels), packed_seq_params=packed)
            return output, lambda losses: (losses.sum(), torch.tensor(0), losses.detach())

        # The packed sequences end anywhere, and one crosses every rank's boundary.
        for shape, offsets in (((1, 48), [0, 1, 10, 10, 41, 48]), ((3, 12), None)):
            tokens, labels = torch.randint(250, (2, *shape), device=DEVICE)
            labels[:, 3] = -100
            expected = whole(tokens, labels=labels, packed_seq_params=packing(offsets))
            expected.sum().backward()
            losses = get_forward_backward_func()(
                forward_step_func=step,
                data_iterator=iter([(tokens, labels, packing(offsets))]),
                model=wrapped,
                num_microbatches=1,
                seq_length=shape[1],
                micro_batch_size=shape[0],
            )
            assert not part.post_process or same_bytes(losses[0], own(expected))
        if "pp" not in kinds:
            assert same_bytes(part(own(tokens)), own(whole(tokens)))
        finalize_model_grads([wrapped], pg_collection=groups)
        assert_gradients(whole, part, {name: weight.main_grad for name, weight in part.named_parameters()})


@pytest.mark.parametrize(
    ("kinds", "name"),
    [*itertools.product(["tp", "tp sp", "pp", "cp"], MODELS), ("tp sp cp", "tied"), ("tp sp pp", "tied")],
)
def test_a_split_model_has_the_logprobs_and_gradients_of_a_whole_one(on_ranks, kinds, name):
    on_ranks(ranks(kinds), compare_models, kinds, name)


def compare_gathering(name):
    with join_job() as groups:
        torch.manual_seed(0)
        model, tokens = build_model(MODELS[name], groups=groups), torch.randint(250, (1, 48), device=DEVICE)
        expected = model(tokens, labels=tokens)
        # A bucket for each weight, and none is gathered before something waits for it.
        options = dict.fromkeys(["overlap_grad_reduce", "overlap_param_gather", "align_param_gather"], True)
        buffers = DistributedDataParallelConfig(use_distributed_optimizer=True, bucket_size=1, **options)
        wrapped = DistributedDataParallel(model.config, buffers, model, pg_collection=groups)
        for bucket in (bucket for buffer in wrapped.buffers for bucket in buffer.buckets):
            bucket.param_data.chunk(2)[1 - dist.get_rank()].fill_(torch.nan)
        assert same_bytes(wrapped(tokens, labels=tokens), expected)


@pytest.mark.parametrize("name", ["plain", "mhc"])
def test_an_overlapped_gather_of_the_weights_is_waited_for(on_ranks, name):
    on_ranks(2, compare_gathering, name)


def own_places(offsets, groups, kinds):
    """Megatron's zigzag over context-parallel ranks, and then its even parts over sequence-parallel ones."""
    places = torch.arange(offsets[-1], device=DEVICE)
    if "cp" in kinds:
        chunks = [places[start:stop].chunk(4) for start, stop in itertools.pairwise(offsets)]
        places = torch.cat([four[i] for four in chunks for i in (groups.cp.rank(), 3 - groups.cp.rank())])
    return places, places.chunk(2)[groups.tp.rank()] if "sp" in kinds else places


def compare_stock(kinds):
    def stock(groups, **fields):
        config = SMALL.transformer_config(use_cpu_initialization=True, **fields)
        model = HybridModel(
            config, gdp_stack_spec, 256, 64, "M*-", position_embedding_type="rope", pg_collection=groups
        )
        rope = model.rotary_pos_emb

        def table(length, packed_seq=False, **_):
            whole = rope.get_emb(length)
            return whole if packed_seq or groups.cp.size() == 1 else whole[own_places([0, length], groups, "cp")[0]]

        if DEVICE == "cpu":  # Megatron caches its tables on a GPU only
            rope.forward = table
        return model.to(DEVICE)

    def states(model, tokens, offsets):
        return model(
            tokens,
            None,
            None,
            packed_seq_params=packing(offsets),
            output_processor=lambda hidden_states, **_: hidden_states,
        )

    # The embedding's dropout, which drops nothing, asks for a GPU's random state.
    with join_job(**sizes(kinds)) as groups, mock.patch("megatron.core.tensor_parallel.get_cuda_rng_tracker"):
        torch.manual_seed(0)
        whole, part = (
            scatter_norms(stock(lone_groups())),
            stock(groups, sequence_parallel="sp" in kinds, **sizes(kinds)),
        )
        copy_shards(whole, part)
        for sequences, offsets in ((1, [0, 4, 32, 40]), (2, None)):
            tokens = torch.randint(256, (sequences, 40), device=DEVICE)
            given, held = own_places(offsets or [0, 40], groups, kinds)
            assert same_bytes(states(part, tokens[:, given], offsets), states(whole, tokens, offsets)[held])
            # The mixer as Megatron's own layer calls it.
            x = torch.randn(40, sequences, 128, device=DEVICE).bfloat16().requires_grad_()
            expected, found = (
                model.decoder.layers[0].mixer(rows, packed_seq_params=packing(offsets))[0]
                for model, rows in ((whole, x), (part, x[held]))
            )
            assert same_bytes(found, expected[held])
            ours, theirs = (torch.autograd.grad(y.float().square().sum(), x)[0][held] for y in (found, expected))
            assert (ours - theirs).norm() < 0.02 * theirs.norm()
        if "cp" in kinds:
            with pytest.raises(ValueError, match="a sequence has 6 tokens.*multiple of 4"):
                states(part, tokens[:1, given], [0, 6, 40])


@pytest.mark.parametrize("kinds", ["tp", "tp sp", "cp", "tp sp cp"])
def test_a_stock_model_and_the_mixer_alone_take_megatrons_layouts(on_ranks, kinds):
    on_ranks(ranks(kinds), compare_stock, kinds)


def refuse():
    with join_job(**sizes("tp")) as groups:
        for fields, message in (
            ({"mamba_num_groups": 1}, "mamba_num_groups is 1; expected a multiple of tensor_model_parallel_size=2"),
            ({"num_query_groups": 1}, "num_query_groups is 1"),
            ({"ffn_hidden_size": 255}, "ffn_hidden_size is 255"),
            ({"mtp_num_layers": 1}, "mtp draft head.*tensor_model_parallel_size=2"),
        ):
            with pytest.raises(ValueError, match=message):
                build_model(dataclasses.replace(SMALL, **fields), groups=groups)
        config = dataclasses.replace(SMALL, mamba_num_groups=1).transformer_config(**sizes("tp"))
        with pytest.raises(ValueError, match="mamba_num_groups is 1"):
            GDPMixer(config, 128, 1, groups)
        part, tokens = (
            split_model(build_model(SMALL), groups, sequence_parallel=True),
            torch.ones(7, device=DEVICE).long(),
        )
        with pytest.raises(ValueError, match="length of input_ids is 7"):
            part(tokens[None])
        with pytest.raises(ValueError, match="logprobs.*sequence_parallel=True"):
            part.logprobs(tokens, tokens, Batch.uniform(1, 7, tokens.device))
        with pytest.raises(ValueError, match="LLM does not support sequence_parallel=True"):
            LLM(part)
        dist.barrier()


def test_every_rank_refuses_what_cannot_be_split(on_ranks):
    on_ranks(2, refuse)
