"""Pretrain a hybrid GDP model with Megatron-LM's own training loop and flags. docs/megatron.md has a command."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import megatron_gdp  # noqa: F401  # first, since it quiets Megatron's import  # isort: skip

import torch
from megatron.core import parallel_state
from megatron.core.context_parallel import ContextParallelBatch, get_batches_on_this_cp_rank
from megatron.core.enums import ModelType
from megatron.core.transformer.multi_token_prediction import mtp_on_this_rank
from megatron.core.utils import flatten_batch_for_packed_sequences, get_attr_wrapped_model, get_batch_on_this_tp_rank
from megatron.training import argument_utils, get_run_config, pretrain
from megatron.training.arguments import parse_and_validate_args
from megatron.training.datasets.providers import build_gpt_datasets
from megatron.training.global_vars import set_run_config
from megatron.training.losses import build_loss_func

from megatron_gdp.training.megatron_lm import drop_missing_fusions, pretrain_environment

FIELDS = ("tokens", "labels", "loss_mask", "position_ids", "attention_mask")
PACKING = ("cu_seqlens", "cu_seqlens_padded", "max_seqlen", "local_cp_size", "dynamic_cp_group")


def next_batch(batches: Iterator[dict[str, Any]] | None, vp_stage: int | None) -> ContextParallelBatch:
    """Tensor-parallel rank 0 reads a batch, and each rank keeps its part."""
    run = get_run_config()
    config, tp = run.model.transformer, parallel_state.get_tensor_model_parallel_group()
    _, dataset, packed = run.data.builder_inputs()
    first = parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=vp_stage)
    last = parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=vp_stage)
    mtp = mtp_on_this_rank(
        layout=config.pipeline_model_parallel_layout,
        mtp_num_layers=config.mtp_num_layers,
        ignore_virtual=False,
        vp_stage=vp_stage,
        pp_group=parallel_state.get_pipeline_model_parallel_group(),
    )
    batch = dict.fromkeys(FIELDS + PACKING)
    if not (first or last or mtp or packed):
        return ContextParallelBatch.from_single_layout(config.linear_cp_layout, batch, None)
    if tp.rank() == 0:
        read = next(batches)
        batch |= {key: read[key].to(torch.cuda.current_device(), non_blocking=True) for key in batch if key in read}
    batch = get_batch_on_this_tp_rank(
        batch,
        has_cu_seqlens=packed,
        dynamic_cp=False,
        create_attention_mask_in_dataloader=dataset.create_attention_mask,
        broadcast_src_rank=parallel_state.get_tensor_model_parallel_src_rank(),
        broadcast_group=tp,
        cp_size=config.context_parallel_size,
        tp_rank=tp.rank(),
        micro_batch_size=run.train.micro_batch_size,
        seq_length=config.max_seq_length_per_sample,
        mtp_on_this_rank=mtp,
        pipeline_model_parallel_size=config.pipeline_model_parallel_size,
        is_pipeline_first_stage=first,
        is_pipeline_last_stage=last,
    )
    return get_batches_on_this_cp_rank(
        flatten_batch_for_packed_sequences(batch),
        boundary_layout=config.linear_cp_layout,
        dynamic_cp=False,
        cp_group=parallel_state.get_context_parallel_group(),
        additional_layouts=[config.attention_cp_layout],
        use_per_sequence_balancing=dataset.inter_document_masking,
        sequence_parallel=config.sequence_parallel,
        tp_group=tp,
        tp_cp_group=parallel_state.get_tensor_and_context_parallel_group(),
        tokens_per_sample=config.max_seq_length_per_sample,
    )


def forward_step(
    loss: Callable[..., Any], batches: Iterator[dict[str, Any]] | None, model: torch.nn.Module
) -> tuple[torch.Tensor, Callable[..., Any]]:
    views = next_batch(batches, get_attr_wrapped_model(model, "vp_stage"))
    tokens, labels, loss_mask, positions, attention_mask = (views.get_batch().get(key) for key in FIELDS)
    losses = model(
        tokens,
        positions,
        attention_mask,
        labels=labels,
        loss_mask=loss_mask,
        packed_seq_params=views.get_packed_seq_params(),
        cp_batch=views,
    )
    return losses, functools.partial(loss, loss_mask, model=model)


def main() -> None:
    with pretrain_environment():
        spec = "gdp_hybrid_stack_spec" if torch.cuda.is_available() else "gdp_local_stack_spec"
        args = parse_and_validate_args(args_defaults={"spec": ["megatron_gdp.models.hybrid", spec]})
        if args.sequence_packing_scheduler or args.dynamic_context_parallel:
            raise SystemExit(
                "error: this script reads no batches for --sequence-packing-scheduler or --dynamic-context-parallel; "
                "pack with --dataloader-inter-document-masking"
            )
        drop_missing_fusions(args)
        run = argument_utils.pretrain_cfg_container_from_args(
            args, argument_utils.hybrid_config_from_args(args), data_cfg=argument_utils.gpt_data_config_from_args(args)
        )
        set_run_config(run)
        datasets = functools.partial(build_gpt_datasets)  # a copy, to carry the mark that every rank must call it
        datasets.is_distributed = True
        pretrain(run, datasets, ModelType.encoder_or_decoder, functools.partial(forward_step, build_loss_func(run)))


if __name__ == "__main__":
    main()
