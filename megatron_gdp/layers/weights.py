"""Modules of one weight each, initialised and checkpointed the way Megatron's own are."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.dist_checkpointing.mapping import ShardedStateDict
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.utils import ensure_metadata_has_dp_cp_group, make_sharded_tensors_for_checkpoint
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ..ops.hyper import InputNorm
from ..ops.norm import rms_norm
from ..ops.projection import project
from ..ops.swiglu import swiglu

type Initializer = Callable[[Tensor], object]
type Offsets = tuple[tuple[int, int, int], ...]
type Metadata = dict[str, Any] | None


def new_parameter(
    config: TransformerConfig,
    shape: Sequence[int],
    initialize: Initializer,
    axis: int | None,
    dtype: torch.dtype | None = None,
) -> nn.Parameter:
    """`axis` is the one that tensor parallelism shards. use_cpu_initialization means torch's default device."""
    device = None if config.use_cpu_initialization else torch.cuda.current_device()
    parameter = nn.Parameter(torch.empty(shape, dtype=dtype or config.params_dtype, device=device))
    if axis is not None:
        tensor_parallel.set_tensor_model_parallel_attributes(parameter, True, axis, 1)
    elif config.sequence_parallel:
        vars(parameter).update(sequence_parallel=True)  # Megatron then sums its gradient over the ranks' tokens
    if config.perform_initialization:
        # The tracker draws differently on each tensor-parallel rank, which copies of one weight must not.
        tracked = not config.use_cpu_initialization and (axis is not None or config.tensor_model_parallel_size == 1)
        with torch.no_grad(), tensor_parallel.get_cuda_rng_tracker().fork() if tracked else contextlib.nullcontext():
            initialize(parameter)
    return parameter


def has_main_grad(weight: Tensor) -> bool:
    """Whether Megatron's DistributedDataParallel has given `weight` an fp32 gradient buffer to accumulate into."""
    main_grad = getattr(weight, "main_grad", None)
    return main_grad is not None and main_grad.dtype == torch.float32


class ShardedModule(nn.Module):
    """Checkpoints its own parameters along their tensor-parallel axes, and its children, which are all of its kind."""

    def __init__(self, tp_group: ProcessGroup | None) -> None:
        super().__init__()
        self.tp_group = tp_group

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: Offsets = (), metadata: Metadata = None
    ) -> ShardedStateDict:
        replicas = ensure_metadata_has_dp_cp_group(metadata)["dp_cp_group"]
        own: dict[str, Any] = dict(self.named_parameters(recurse=False))
        axes = {name: value.partition_dim for name, value in own.items() if getattr(value, "partition_dim", -1) >= 0}
        sharded = make_sharded_tensors_for_checkpoint(
            own, prefix, axes, sharded_offsets, tp_group=self.tp_group, dp_cp_group=replicas
        )
        for name, child in self.named_children():
            assert isinstance(child, ShardedModule)
            sharded.update(child.sharded_state_dict(f"{prefix}{name}.", sharded_offsets, metadata))
        return sharded


class Weight(ShardedModule):
    """Gives a parameter its Megatron name, such as `conv1d.weight`."""

    def __init__(self, weight: nn.Parameter, tp_group: ProcessGroup | None) -> None:
        super().__init__(tp_group)
        self.weight = weight

    def extra_repr(self) -> str:
        return str(list(self.weight.shape))


class Linear(Weight):
    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return project(x, self.weight, residual=residual, accumulate_main_grad=has_main_grad(self.weight))


def new_norm_weight(
    config: TransformerConfig,
    width: int,
    axis: int | None,
    zero_centered: bool = False,
    dtype: torch.dtype | None = None,
) -> nn.Parameter:
    weight = new_parameter(config, [width], nn.init.zeros_ if zero_centered else nn.init.ones_, axis, dtype)
    vars(weight).update(is_rmsnorm_weight=True)
    return weight


class RMSNorm(Weight):
    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        # Megatron gives a final norm no process group, so the stack sets those of all norms.
        super().__init__(new_norm_weight(config, hidden_size, None, config.layernorm_zero_centered_gamma), None)
        self.eps, self.zero_centered = eps, config.layernorm_zero_centered_gamma

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps, zero_centered=self.zero_centered)


def _is_bare(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether nothing is lost by not calling it. Megatron gathers parameters in hooks, for one."""
    return type(module) is kind and not (module._forward_pre_hooks or module._forward_hooks)


def project_input(projection: Linear, x: Tensor, norm: RMSNorm | None, gated: bool = False) -> Tensor:
    """`projection(norm(x))`, and if `gated` its SwiGLU. Without autograd one kernel may do it all."""
    if not torch.is_grad_enabled() and _is_bare(projection, Linear) and (norm is None or _is_bare(norm, RMSNorm)):
        fused = None if norm is None else InputNorm(norm.weight, norm.eps, norm.zero_centered)
        return project(x, projection.weight, fused, gated)
    y = projection(x if norm is None else norm(x))
    return swiglu(y) if gated else y
