"""Wall time of a greedy decode step of Megatron-Core's dynamic engine. This changes its process for good."""

import functools
import importlib
import importlib.machinery
import importlib.util
import itertools
import math
import os
import sys
import time
from typing import Any

import torch
import torch.nn.functional as F
from fla.modules.norm.layernorm_gated import RMSNormGated

from .inputs import FFN, HIDDEN, PATTERN, PROMPT_TOKENS, VOCAB, G, H, K, M, V, prompts
from .timing import Measurement, summarize

BLOCKS, BLOCK_STEPS = 5, 20
NEW_TOKENS = 2 * (BLOCKS + 1) * BLOCK_STEPS + 8  # the same requests serve the warm-up and the timed run


class NumberTokenizer:
    eod = bos = None
    vocab_size = VOCAB

    def tokenize(self, text: str) -> list[int]:
        return [int(word) for word in text.split()]

    def detokenize(self, ids: list[int], **options: object) -> str:
        return " ".join(map(str, ids))


def _mixer_module() -> Any:
    """Megatron's mixer without mamba-ssm and causal-conv1d, of which its engine would use only the gated norm."""
    for name in ("mamba_ssm", "mamba_ssm.ops", "mamba_ssm.ops.triton", "mamba_ssm.ops.triton.layernorm_gated"):
        sys.modules[name] = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None, is_package=True))
    sys.modules[name].RMSNorm = RMSNormGated
    sys.modules["fla.modules.l2norm"] = importlib.import_module("fla.modules.norm.l2norm")  # moved in 0.6
    module = importlib.import_module("megatron.core.ssm.gated_delta_product")
    assert module.HAVE_MAMBA_SSM and module.HAVE_FLA and module.HAVE_EINOPS
    module.check_fla_sequence_packing_support = lambda: (True, None)
    return module


def _model() -> torch.nn.Module:
    gdp = _mixer_module()  # before any other Megatron import, which would look for mamba-ssm

    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
    from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
    from megatron.core.models.hybrid.hybrid_model import HybridModel
    from megatron.core.ops.norm.torch_norm import WrappedTorchNorm
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.core.ssm.mamba_layer import MambaLayer, MambaLayerSubmodules
    from megatron.core.ssm.mlp_layer import MLPLayer
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.mlp import MLP, MLPSubmodules
    from megatron.core.transformer.module import Float16Module
    from megatron.core.transformer.spec_utils import ModuleSpec
    from megatron.core.transformer.transformer_layer import TransformerLayerSubmodules

    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel(1, 1)
    tensor_parallel.model_parallel_cuda_manual_seed(1, inference_rng_tracker=True, force_reset_rng=True)

    column, row = tensor_parallel.ColumnParallelLinear, tensor_parallel.RowParallelLinear
    mixer = ModuleSpec(gdp.GatedDeltaProductMixer, submodules=gdp.GatedDeltaProductMixerSubmodules(column, row))
    mlp = functools.partial(MLP.as_mlp_submodule, submodules=MLPSubmodules(linear_fc1=column, linear_fc2=row))
    mixer_layer = MambaLayerSubmodules(norm=WrappedTorchNorm, mixer=mixer, mamba_bda=get_bias_dropout_add)
    mlp_layer = TransformerLayerSubmodules(pre_mlp_layernorm=WrappedTorchNorm, mlp=mlp, mlp_bda=get_bias_dropout_add)
    layers = HybridStackSubmodules(
        mamba_layer=ModuleSpec(MambaLayer, submodules=mixer_layer),
        mlp_layer=ModuleSpec(MLPLayer, submodules=mlp_layer),
        final_norm=WrappedTorchNorm,
    )
    config = TransformerConfig(
        num_layers=len(PATTERN),
        hidden_size=HIDDEN,
        ffn_hidden_size=FFN,
        num_attention_heads=1,
        kv_channels=16,
        mamba_num_heads=H,
        mamba_head_dim=V,
        mamba_state_dim=K,
        mamba_num_groups=G,
        gdp_num_householder=M,
        normalization="RMSNorm",
        add_bias_linear=False,
        gated_linear_unit=True,
        activation_func=F.silu,
        bias_activation_fusion=True,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        bf16=True,
        params_dtype=torch.bfloat16,
        transformer_impl="local",
        is_hybrid_model=True,
        inference_rng_tracker=True,
        cuda_graph_impl="local",
        inference_cuda_graph_scope="block",
    )
    model = HybridModel(
        config, ModuleSpec(HybridStack, submodules=layers), VOCAB, 8192, PATTERN, position_embedding_type="none",
        parallel_output=False, pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
    )  # fmt: skip
    return Float16Module(config, model.cuda()).eval().requires_grad_(False)


@functools.cache
def _engine(requests: int) -> Any:
    model = _model()

    from megatron.core.inference.config import InferenceConfig, MambaInferenceStateConfig
    from megatron.core.inference.contexts import DynamicInferenceContext
    from megatron.core.inference.engines import DynamicInferenceEngine
    from megatron.core.inference.model_inference_wrappers.gpt.gpt_inference_wrapper import GPTInferenceWrapper
    from megatron.core.inference.sampling_params import SamplingParams
    from megatron.core.inference.text_generation_controllers.text_generation_controller import TextGenerationController

    state = MambaInferenceStateConfig.from_model(model, ssm_states_dtype=torch.float32)
    state.layer_type_list = [*state.layer_type_list, "*"]  # the context insists on an attention layer; none runs
    slots, length = -(-requests // 4) * 4, PROMPT_TOKENS + NEW_TOKENS + 64
    state_bytes = PATTERN.count("M") * (4 * math.prod(state.ssm_states_shape) + 2 * math.prod(state.conv_states_shape))
    page_bytes = (length // 256 + 4) * 2**14
    settings = InferenceConfig(
        mamba_inference_state_config=state,
        max_requests=slots,
        max_tokens=slots * PROMPT_TOKENS + 256,
        max_sequence_length=length,
        buffer_size_gb=slots * (state_bytes + page_bytes) / 2**30 + 0.001,
        num_cuda_graphs=4,
        use_cuda_graphs_for_non_decode_steps=False,
        async_sched_mode="async",
        gc_mode="default",
    )
    context = DynamicInferenceContext(model.config, settings)
    controller = TextGenerationController(GPTInferenceWrapper(model, context), NumberTokenizer())
    engine = DynamicInferenceEngine(controller, context)
    for index, prompt in enumerate(prompts(requests)):
        engine.add_request(index, prompt, SamplingParams(top_k=1, num_tokens_to_generate=NEW_TOKENS, termination_id=-1))
    return engine


def step(requests: int) -> Measurement:
    """Nothing waits for the GPU between steps, since that would undo the engine's overlap of host and device work."""
    engine, stamps = _engine(requests), []
    for _ in range(BLOCKS + 1):
        for _ in range(BLOCK_STEPS):
            engine.step_modern()
        stamps.append(time.perf_counter())
    context = engine.context
    assert context.total_request_count - context.paused_request_count == requests and context.is_decode_only()
    times = [1e6 * (end - start) / BLOCK_STEPS for start, end in itertools.pairwise(stamps)]
    return summarize(times) | {"graph": bool(context.using_cuda_graph_this_step())}
