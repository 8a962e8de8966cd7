"""A training step and a validation, on Megatron's data parallelism, forward-backward function and optimizer."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from ..models import GDPModel
from ..ops.logprobs.reference import IGNORED_TARGET
from .arguments import Arguments, Schedule
from .batches import MicroBatch


@dataclass(frozen=True)
class StepResult:
    loss: float
    learning_rate: float
    gradient_norm: float


def _sum_losses(targets: Tensor, losses: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """What to differentiate, its number of targets, and both again for the report."""
    total = losses.sum()
    return total, targets, torch.stack([total.detach().double(), targets.double()])


def _forward(batches: Iterator[MicroBatch], model: DistributedDataParallel) -> tuple[Tensor, Callable[..., object]]:
    batch, device = next(batches), model.module.output_weight.device
    labels = batch.labels.to(device)
    packing = PackedSeqParams(qkv_format="thd", cu_seqlens_q=batch.offsets)
    losses = model(batch.tokens.to(device), labels=labels, packed_seq_params=packing)
    return losses, functools.partial(_sum_losses, (labels != IGNORED_TARGET).sum(dtype=torch.int32))


class Trainer:
    def __init__(self, model: GDPModel, arguments: Arguments, schedule: Schedule) -> None:
        config, self.groups = model.config, model.pg_collection
        self.schedule = schedule
        # Gradients are sums, divided once by the targets of the whole step, however rows fall on ranks.
        config.calculate_per_token_loss = True
        config.finalize_model_grads_func = finalize_model_grads
        ranks = self.groups.dp.size()
        sharded = arguments.use_distributed_optimizer
        buffers = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True, overlap_grad_reduce=ranks > 1, use_distributed_optimizer=sharded
        )
        self.model = DistributedDataParallel(config, buffers, model, pg_collection=self.groups)
        config.no_sync_func = self.model.no_sync
        self.rows_a_pass = schedule.micro_batch_size * ranks
        adam = OptimizerConfig(
            lr=schedule.lr,
            min_lr=schedule.min_lr,
            weight_decay=arguments.weight_decay,
            adam_beta1=arguments.adam_beta1,
            adam_beta2=arguments.adam_beta2,
            clip_grad=arguments.clip_grad,
            bf16=True,
            params_dtype=config.params_dtype,
            use_distributed_optimizer=sharded,
        )
        self.optimizer = get_megatron_optimizer(
            adam, [self.model], use_gloo_process_groups=False, pg_collection=self.groups
        )
        self.scheduler = OptimizerParamScheduler(
            self.optimizer,
            init_lr=0.0,
            max_lr=schedule.lr,
            min_lr=schedule.min_lr,
            lr_warmup_steps=schedule.lr_warmup_iters,
            lr_decay_steps=arguments.steps,
            lr_decay_style=arguments.lr_decay_style,
            start_wd=arguments.weight_decay,
            end_wd=arguments.weight_decay,
            wd_incr_steps=arguments.steps,
            wd_incr_style="constant",
        )

    def step(self, batches: Iterator[MicroBatch]) -> StepResult:
        self.scheduler.step(1)
        self.model.zero_grad_buffer()
        self.optimizer.zero_grad()
        loss = self._check_finite("training loss", self._run(batches, self.schedule.global_batch_size, False))
        _, norm, _ = self.optimizer.step()
        norm = self._check_finite("gradient norm", float(norm))
        return StepResult(loss, self.optimizer.param_groups[0]["lr"], norm)

    @torch.no_grad()
    def validate(self, batches: Iterator[MicroBatch], rows: int) -> float:
        return self._check_finite("validation loss", self._run(batches, rows, True))

    @torch.no_grad()
    def check_weights(self) -> None:
        """An update may overflow although its loss and gradient were finite."""
        largest = torch.stack([weight.abs().max().float() for weight in self.model.parameters()]).max()
        self._check_finite("largest weight", float(largest))

    def _run(self, batches: Iterator[MicroBatch], rows: int, forward_only: bool) -> float:
        """The mean loss of at least `rows` rows, the same number on every rank."""
        sums = get_forward_backward_func()(
            forward_step_func=_forward,
            data_iterator=batches,
            model=self.model,
            num_microbatches=math.ceil(rows / self.rows_a_pass),
            seq_length=self.schedule.seq_length,
            micro_batch_size=self.schedule.micro_batch_size,
            forward_only=forward_only,
            pg_collection=self.groups,
        )
        totals = torch.stack(sums).sum(0)
        dist.all_reduce(totals, group=self.groups.dp)
        loss, targets = totals.tolist()
        return loss / max(targets, 1)

    def _check_finite(self, name: str, value: float) -> float:
        """`value` is the same on every rank, so all of them stop."""
        if not math.isfinite(value):
            raise FloatingPointError(
                f"the {name} is {value} at step {self.scheduler.num_steps}, so the run stopped without saving; "
                "try a lower --lr"
            )
        return value
