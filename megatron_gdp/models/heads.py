"""Building the draft heads that a ModelConfig names."""

from collections.abc import Iterator

from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig

from ..layers.drafts import MTP, DraftHead, DSpark, Eagle
from .config import ModelConfig


def build_heads(
    model: ModelConfig, config: TransformerConfig, groups: ProcessGroupCollection
) -> Iterator[tuple[str, DraftHead]]:
    """Their layers are numbered after the target's, each with a number of its own."""
    first, depths = config.num_layers + 1, model.mtp_num_layers or 0
    if depths:
        yield "mtp", MTP(config, first, groups, model.rope, depths)
    if model.eagle_taps:
        yield "eagle", Eagle(config, first + depths, groups, model.draft_rope, model.eagle_taps)
    if model.dspark_taps and model.dspark_num_layers:
        sizes = model.dspark_num_layers, model.dspark_block_size, (model.padded_vocab_size, model.dspark_markov_rank)
        yield "dspark", DSpark(config, first + depths + 1, groups, model.draft_rope, model.dspark_taps, *sizes)


def missing_head(drafter: str) -> str:
    together = " (or with the model itself, by --mtp-num-layers 1)" if drafter == "mtp" else ""
    return (
        f"drafter is {drafter!r}, and the model has no weights for it; expected a checkpoint with that head. "
        f"Train it with `torchrun -m megatron_gdp.training --pretrained-checkpoint MODEL --drafters {drafter} "
        f"--data FILE --steps N --out DIR`{together}, or use drafter='ngram', which needs none"
    )
