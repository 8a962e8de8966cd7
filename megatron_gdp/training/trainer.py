"""A training step and a validation, on Megatron's data parallelism, forward-backward function and optimizer."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from torch import Tensor

from ..models import GDPModel
from ..ops.logprobs.reference import IGNORED_TARGET
from .arguments import Arguments, Schedule
from .batches import MicroBatch
from .draft_losses import Score
from .objective import Objective

type HeadFigures = dict[str, dict[str, list[float]]]  # by head, its "loss" and "accuracy" at each depth


@dataclass(frozen=True)
class StepResult:
    loss: float
    learning_rate: float
    gradient_norm: float
    heads: HeadFigures = field(default_factory=dict)


def _figures(sums: Tensor) -> dict[str, list[float]]:
    score = Score(*sums)
    loss, accuracy = score.loss / score.targets.clamp(min=1), score.agreed / score.compared.clamp(min=1)
    return {"loss": loss.tolist(), "accuracy": accuracy.tolist()}


def _means(sums: dict[str, Tensor]) -> tuple[float, HeadFigures]:
    loss, targets = sums["model"].tolist()
    return loss / max(targets, 1), {name: _figures(part.cpu()) for name, part in sums.items() if name != "model"}


class Trainer:
    def __init__(self, model: GDPModel, arguments: Arguments, schedule: Schedule) -> None:
        config, self.groups = model.config, model.pg_collection
        self.device, self.is_split = next(model.parameters()).device, model.is_split
        self.schedule, self.objective = schedule, Objective(model, arguments, schedule.seq_length)
        # Gradients are sums, divided once by the targets of the whole step, however rows fall on ranks.
        config.calculate_per_token_loss = True
        config.finalize_model_grads_func = finalize_model_grads
        ranks = self.groups.dp.size()
        sharded = arguments.use_distributed_optimizer
        buffers = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True,
            overlap_grad_reduce=self.groups.dp_cp.size() > 1,
            use_distributed_optimizer=sharded,
        )
        self.model = DistributedDataParallel(config, buffers, model, pg_collection=self.groups)
        config.no_sync_func = self.model.no_sync
        self.pipeline = P2PCommunicator(self.groups.pp, config) if self.groups.pp.size() > 1 else None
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
        self.adam = self.optimizer.optimizer
        if isinstance(self.adam, torch.optim.AdamW):
            for group in self.adam.param_groups:
                group["fused"] = True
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
        sums = self._run(batches, self.schedule.global_batch_size, False)
        norm = self._update()  # queued before the host waits for the loss
        loss, heads = _means(sums)
        self._check_finite("training loss", loss)
        norm = self._check_finite("gradient norm", float(norm))
        return StepResult(loss, self.optimizer.param_groups[0]["lr"], norm, heads)

    @torch.no_grad()
    def _update(self) -> Tensor | float:
        """Clip the gradients and take Adam's step. Gives their norm before clipping."""
        if not isinstance(self.adam, torch.optim.AdamW):
            return self.optimizer.step()[1]
        # Without Transformer Engine or apex, Megatron would wait for each tensor's norm, and copy it twice to clip it.
        [optimizer] = self.optimizer.chained_optimizers
        optimizer.prepare_grads()
        squares = torch.nn.utils.get_total_norm(optimizer.get_grads_for_grad_norm()).to(self.device).square()
        dist.all_reduce(squares, group=optimizer.get_grad_stats_parallel_group())
        norm, limit = squares.sqrt(), optimizer.config.clip_grad
        if limit:
            vars(self.adam)["grad_scale"] = ((norm + 1e-6) / limit).clamp(min=1.0)  # the fused step divides by it
        optimizer.step_with_ready_grads()
        return norm

    @torch.no_grad()
    def validate(self, batches: Iterator[MicroBatch], rows: int) -> tuple[float, HeadFigures]:
        loss, heads = _means(self._run(batches, rows, True))
        return self._check_finite("validation loss", loss), heads

    @torch.no_grad()
    def check_weights(self) -> None:
        """An update may overflow although its loss and gradient were finite."""
        largest = torch.stack([weight.abs().max().float() for weight in self.model.parameters()]).max()
        if self.is_split:
            largest = largest.nan_to_num(math.inf, math.inf)  # a reduction may drop a NaN
            dist.all_reduce(largest, dist.ReduceOp.MAX)
        self._check_finite("largest weight", float(largest))

    def _forward(
        self, batches: Iterator[MicroBatch], model: DistributedDataParallel
    ) -> tuple[Tensor, Callable[[Tensor], object] | None]:
        """Megatron wants a tensor, and a function from it to a sum, its number of targets, and what to report."""
        batch, device, cp = next(batches), self.device, self.groups.cp
        if cp.size() > 1:
            batch = batch.part(cp.rank(), cp.size())
        labels = batch.labels.to(device)
        targets = (labels != IGNORED_TARGET).sum(dtype=torch.int32)
        if self.objective.heads:
            total, loss, scores = self.objective(batch)
        else:
            packing = PackedSeqParams(qkv_format="thd", cu_seqlens_q=batch.offsets)
            output = model(batch.tokens.to(device), labels=labels, packed_seq_params=packing)
            if not model.module.post_process:
                return output, None
            total = loss = output.sum()
            scores = {}
        sums = scores | {"model": torch.stack([loss.double(), targets.double()])}
        return total, lambda total: (total, targets, {name: part.detach().double() for name, part in sums.items()})

    def _run(self, batches: Iterator[MicroBatch], rows: int, forward_only: bool) -> dict[str, Tensor]:
        """The model's and each head's sums over at least `rows` rows, the same on every rank."""
        sums = get_forward_backward_func()(
            forward_step_func=self._forward,
            data_iterator=batches,
            model=self.model,
            num_microbatches=math.ceil(rows / self.rows_a_pass),
            seq_length=self.schedule.seq_length * self.schedule.micro_batch_size,  # the rows are packed into one
            micro_batch_size=1,
            forward_only=forward_only,
            p2p_communicator=self.pipeline,
            pg_collection=self.groups,
        )
        # Only a pipeline's last stage has any.
        sums = sums or [{"model": torch.zeros(2, dtype=torch.float64, device=self.device)}]
        totals = torch.stack([torch.cat([part.flatten() for part in passed.values()]) for passed in sums]).sum(0)
        dist.all_reduce(totals, group=self.groups.dp_cp)
        if self.groups.pp.size() > 1:
            dist.all_reduce(totals, group=self.groups.pp)
        parts = totals.split([part.numel() for part in sums[0].values()])
        return {name: part.view_as(like) for (name, like), part in zip(sums[0].items(), parts, strict=True)}

    def _check_finite(self, name: str, value: float) -> float:
        """`value` is the same on every rank, so all of them stop."""
        if not math.isfinite(value):
            raise FloatingPointError(
                f"the {name} is {value} at step {self.scheduler.num_steps}, so the run stopped without saving; "
                "try a lower --lr"
            )
        return value
