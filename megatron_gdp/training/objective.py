"""What a run with draft heads minimises, from one forward of the target."""

import torch
from torch import Tensor

from ..layers import PassContext
from ..layers.drafts import MTP, DSpark, Eagle
from ..layers.stack import Features
from ..models import GDPModel
from .arguments import Arguments
from .batches import MicroBatch
from .draft_losses import Lines, Score, dspark_loss, mtp_loss, next_token_loss, sample_anchors, unrolled_loss

MTP_WEIGHT = 0.1
UNROLL_STEPS = 4
TOKENS_AN_ANCHOR = 8


class Objective:
    """Creating one freezes the parameters that the run leaves alone, so do that before wrapping the model."""

    def __init__(self, model: GDPModel, arguments: Arguments, seq_length: int) -> None:
        self.model, self.seq_length, self.seed = model, seq_length, arguments.seed
        self.mtp_weight = MTP_WEIGHT if arguments.mtp_loss_scaling_factor is None else arguments.mtp_loss_scaling_factor
        self.unroll_steps = arguments.unroll_steps or UNROLL_STEPS
        self.anchors = arguments.dspark_anchors or -(-seq_length // TOKENS_AN_ANCHOR)
        self.frozen = bool(arguments.drafters)
        chosen = arguments.drafters or (("mtp",) if self.mtp_weight else ())
        self.heads = {name: model.draft_head(name) for name in model.model_config.drafters if name in chosen}
        model.requires_grad_(not self.frozen)
        for name in model.model_config.drafters:
            model.draft_head(name).requires_grad_(name in self.heads)
        if self.frozen and "mtp" in self.heads:
            for depth in list(model.mtp.layers)[1:]:  # unrolling repeats the first
                depth.requires_grad_(False)

    def __call__(self, batch: MicroBatch) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """The sum to differentiate, the sum to report as the run's loss, and each head's Score as one tensor."""
        model = self.model
        lines = Lines.of(batch, self.seq_length, model.output_weight.device)
        taps = tuple(sorted({tap for head in self.heads.values() for tap in head.taps}))
        streams = any(head.reads_streams for head in self.heads.values())
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self.frozen):
            embedded = model.embed(lines.tokens)
            features = model.decoder.features(embedded, PassContext(lines.batch), taps, streams)
        scores: dict[str, Score] = {}
        if not self.frozen:
            loss = next_token_loss(model, features.hidden, lines, 1)
            extra, scores["mtp"] = mtp_loss(model, features, embedded, lines)
            return loss + self.mtp_weight * extra, loss, {"mtp": torch.stack(scores["mtp"])}
        losses = {}
        for name, head in self.heads.items():
            own = _select(features, taps, head.taps)
            if isinstance(head, DSpark):
                anchors = sample_anchors(lines, self.anchors, self.seed, batch.first_row)
                losses[name], scores[name] = dspark_loss(model, head, own, embedded, lines, anchors)
            else:
                assert isinstance(head, MTP | Eagle)
                losses[name], scores[name] = unrolled_loss(model, head, own, embedded, lines, self.unroll_steps)
        total = torch.stack(list(losses.values())).sum()
        return total, total, {name: torch.stack(score) for name, score in scores.items()}


def _select(features: Features, taps: tuple[int, ...], wanted: tuple[int, ...]) -> Features:
    if features.auxiliary is None or wanted in ((), taps):
        return features
    parts = features.auxiliary.chunk(len(taps), 1)
    return features._replace(auxiliary=torch.cat([parts[taps.index(tap)] for tap in wanted], 1))
