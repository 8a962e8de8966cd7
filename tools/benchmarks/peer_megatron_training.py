"""A training step of Megatron-Core's own GDP stack, on Transformer Engine and flash-linear-attention."""

from collections.abc import Callable
from unittest import mock

import torch
from fla.modules.causal_conv1d import causal_conv1d
from torch import Tensor

from .megatron_mixer import gdp

# isort: split
from megatron.core import tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.extensions.transformer_engine import HAVE_TE
from megatron.core.models.hybrid.hybrid_layer_specs import gated_delta_product_stack_spec
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func

from . import stages  # noqa: F401  (it chooses flash-linear-attention's faster convolution, and allows its backward)
from .models import copy_our_weights, model_config
from .sizes import VOCAB
from .timing import Subject
from .training import ARGUMENTS, SCHEDULE, groups, rows, stepped


def _convolve(x: Tensor, weight: Tensor, bias: None, activation: str, seq_idx: None) -> Tensor:
    """In place of causal-conv1d, on the same channels-last view. Megatron would fall back to torch's slow Conv1d."""
    return causal_conv1d(x.transpose(1, 2), weight, activation=activation)[0].transpose(1, 2)


gdp.causal_conv1d_fn = _convolve


def _model(pattern: str) -> HybridModel:
    """With the fusions that Megatron-LM turns on by default, and Transformer Engine's cross-entropy."""
    if not HAVE_TE:
        raise ImportError("this peer needs Transformer Engine")
    shared = groups()
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    config = model_config(pattern).transformer_config(
        transformer_impl="transformer_engine",
        bias_activation_fusion=True,
        bias_dropout_fusion=True,
        gradient_accumulation_fusion=True,
        cross_entropy_loss_fusion=True,
        cross_entropy_fusion_impl="te",
        calculate_per_token_loss=True,
        finalize_model_grads_func=finalize_model_grads,
    )
    # The output layer would need apex to add to its gradient in the GEMM. The others have Transformer Engine for that.
    with mock.patch.object(tensor_parallel.layers, "_grad_accum_fusion_available", True):
        model = HybridModel(
            config, gated_delta_product_stack_spec, VOCAB, SCHEDULE.seq_length, pattern,
            position_embedding_type="none", pg_collection=shared,
        )  # fmt: skip
    model.output_layer.gradient_accumulation_fusion = False
    copy_our_weights(pattern, model)
    return model.cuda()


def step(pattern: str) -> Subject:
    earlier_bytes, model, (tokens, labels) = torch.cuda.memory_allocated(), _model(pattern), rows()
    buffers = DistributedDataParallelConfig(grad_reduce_in_fp32=True)
    wrapped = DistributedDataParallel(model.config, buffers, model, pg_collection=groups())
    adam = OptimizerConfig(
        lr=SCHEDULE.lr / SCHEDULE.lr_warmup_iters,
        weight_decay=ARGUMENTS.weight_decay,
        adam_beta2=ARGUMENTS.adam_beta2,
        clip_grad=ARGUMENTS.clip_grad,
        bf16=True,
        params_dtype=torch.bfloat16,
    )
    optimizer = get_megatron_optimizer(adam, [wrapped], use_gloo_process_groups=False, pg_collection=groups())
    targets = torch.tensor(labels.numel(), dtype=torch.int32).cuda()

    def forward(unused: None, wrapped: DistributedDataParallel) -> tuple[Tensor, Callable[[Tensor], object]]:
        total = wrapped(tokens.cuda(), None, None, labels=labels.cuda()).sum()
        return total, lambda total: (total, targets, {"loss": total.detach().clone()})

    def train() -> float:
        wrapped.zero_grad_buffer()
        optimizer.zero_grad()
        [report] = get_forward_backward_func()(
            forward_step_func=forward, data_iterator=None, model=wrapped, num_microbatches=1, forward_only=False,
            seq_length=SCHEDULE.seq_length, micro_batch_size=len(tokens), pg_collection=groups(),
        )  # fmt: skip
        optimizer.step()
        return report["loss"].item() / labels.numel()

    return stepped(train, model, earlier_bytes)
