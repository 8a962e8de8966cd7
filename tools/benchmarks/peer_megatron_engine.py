"""Megatron-Core's dynamic engine on its local layers. A process can hold only one."""

import asyncio
import functools
import math
import os
import time

import torch

from .megatron_mixer import gdp

# isort: split
from megatron.core import parallel_state, tensor_parallel
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.inference.config import InferenceConfig, MambaInferenceStateConfig
from megatron.core.inference.contexts import DynamicInferenceContext
from megatron.core.inference.engines import DynamicInferenceEngine
from megatron.core.inference.model_inference_wrappers.gpt.gpt_inference_wrapper import GPTInferenceWrapper
from megatron.core.inference.sampling_params import SamplingParams
from megatron.core.inference.text_generation_controllers.text_generation_controller import TextGenerationController
from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.ops.norm.torch_norm import WrappedTorchNorm as Norm
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.ssm.mamba_layer import MambaLayer, MambaLayerSubmodules
from megatron.core.ssm.mlp_layer import MLPLayer
from megatron.core.transformer import multi_token_prediction as mtp
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_layer import TransformerLayerSubmodules

from . import serving
from .inputs import prompts
from .models import copy_our_weights, model_config
from .sizes import VOCAB, Engine, Load

MTP_PATTERN = "-"  # without flash-attn its head can have no attention layer
PAGE_TOKENS, PAGE_BYTES = 256, 2**14  # of the attention layer that the context insists on, and that never runs

mtp.is_inference_column_parallel_linear = lambda module: False  # it raises without Transformer Engine


class NumberTokenizer:
    eod = bos = None
    vocab_size = VOCAB

    def tokenize(self, text: str) -> list[int]:
        return [int(word) for word in text.split()]

    def detokenize(self, ids: list[int], **options: object) -> str:
        return " ".join(map(str, ids))


def _stack() -> ModuleSpec:
    column, row = tensor_parallel.ColumnParallelLinear, tensor_parallel.RowParallelLinear
    mixer = ModuleSpec(gdp.GatedDeltaProductMixer, submodules=gdp.GatedDeltaProductMixerSubmodules(column, row))
    mlp = functools.partial(MLP.as_mlp_submodule, submodules=MLPSubmodules(linear_fc1=column, linear_fc2=row))
    mixer_layer = MambaLayerSubmodules(norm=Norm, mixer=mixer, mamba_bda=get_bias_dropout_add)
    mlp_layer = TransformerLayerSubmodules(pre_mlp_layernorm=Norm, mlp=mlp, mlp_bda=get_bias_dropout_add)
    parts = mtp.MultiTokenPredictionLayerSubmodules(enorm=Norm, hnorm=Norm, eh_proj=column, layer_norm=Norm)
    depths = mtp.MultiTokenPredictionBlockSubmodules([ModuleSpec(mtp.MultiTokenPredictionLayer, submodules=parts)])
    layers = HybridStackSubmodules(
        mamba_layer=ModuleSpec(MambaLayer, submodules=mixer_layer),
        mlp_layer=ModuleSpec(MLPLayer, submodules=mlp_layer),
        mtp_block_spec=ModuleSpec(mtp.MultiTokenPredictionBlock, submodules=depths),
        final_norm=Norm,
    )
    return ModuleSpec(HybridStack, submodules=layers)


def _model(engine: Engine) -> torch.nn.Module:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group(backend="gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel(1, 1)
    tensor_parallel.model_parallel_cuda_manual_seed(1, inference_rng_tracker=True, force_reset_rng=True)
    config = model_config(engine.pattern).transformer_config(
        num_attention_heads=1,
        num_query_groups=1,
        kv_channels=16,
        bias_activation_fusion=True,
        inference_rng_tracker=True,
        cuda_graph_impl="local",
        inference_cuda_graph_scope="block",
        **({"mtp_num_layers": 1, "mtp_use_repeated_layer": True} if engine.drafts else {}),
    )
    model = HybridModel(
        config, _stack(), VOCAB, engine.context, engine.pattern + (f"/{MTP_PATTERN}" if engine.drafts else ""),
        position_embedding_type="none", parallel_output=False,
        pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
    )  # fmt: skip
    copy_our_weights(engine.pattern, model)
    return Float16Module(config, model.cuda()).eval().requires_grad_(False)


@functools.cache
def _engine(engine: Engine) -> DynamicInferenceEngine:
    model = _model(engine)
    state = MambaInferenceStateConfig.from_model(model, ssm_states_dtype=torch.float32)
    state.layer_type_list = [*state.layer_type_list, "*"]
    states = engine.pattern.count("M") * (engine.drafts + 2 if engine.drafts else 1)  # with a snapshot for each token
    slot_bytes = states * (4 * math.prod(state.ssm_states_shape) + 2 * math.prod(state.conv_states_shape))
    slot_bytes += (engine.context // PAGE_TOKENS + 4) * PAGE_BYTES
    settings = InferenceConfig(
        mamba_inference_state_config=state,
        mtp_layer_type_list=list(MTP_PATTERN) if engine.drafts else None,
        num_speculative_tokens=engine.drafts,
        max_requests=engine.slots,
        max_tokens=engine.step_tokens,
        max_sequence_length=engine.context,
        buffer_size_gb=engine.slots * slot_bytes / 2**30 + 0.001,
        num_cuda_graphs=engine.graphs,
        use_cuda_graphs_for_non_decode_steps=engine.prefill_graphs,
        cuda_graph_all_prefills=engine.prefill_graphs,
        async_sched_mode="async",
    )
    context = DynamicInferenceContext(model.config, settings)
    return DynamicInferenceEngine(
        TextGenerationController(GPTInferenceWrapper(model, context), NumberTokenizer()), context
    )


def serve(engine: Engine, load: Load, batch: list[list[int]], tokens: int) -> serving.Served:
    theirs, [newcomer] = _engine(engine), prompts(1, load.joining)
    sampling = {"top_p": load.top_p, "return_log_probs": True} if load.top_p else {"top_k": 1}
    options = {"termination_id": -1, "skip_prompt_log_probs": True, "detokenize_generations": False} | sampling

    def add(prompt: list[int], tokens: int) -> asyncio.Future:
        params = SamplingParams(num_tokens_to_generate=tokens, **options)
        return theirs.add_request(next(theirs.request_counter), prompt, params)

    stamps = [time.perf_counter()]
    futures = [add(prompt, tokens) for prompt in batch]

    async def run() -> None:
        """One coroutine, as in its server: `generate` would enter the event loop anew for every step."""
        while not all(future.done() for future in futures):
            if newcomer and len(stamps) < tokens:
                add(newcomer, 1)
            await theirs.async_step()
            stamps.append(time.perf_counter())
            if len(stamps) == serving.SETTLING + 1:
                assert theirs.context.using_cuda_graph_this_step(), "the peer has no graph for this step"

    theirs._run_coroutine_sync(run())
    return serving.Served(stamps, [list(future.result().generated_tokens) for future in futures])


step, first_token = functools.partial(serving.step, serve), functools.partial(serving.first_token, serve)
