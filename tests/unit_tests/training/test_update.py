"""The trainer's update against Megatron's own optimizer step."""

import pytest
import torch

from megatron_gdp.models import build_model, preset
from megatron_gdp.training.arguments import Arguments
from megatron_gdp.training.ranks import join_job
from megatron_gdp.training.trainer import Trainer


def updates(trainer, update):
    """The norms of three steps on random gradients of very different sizes, and the fp32 weights after them."""
    generator, norms = torch.Generator().manual_seed(0), []
    for size in (1.0, 1e-4, 0.03):
        trainer.scheduler.step(1)
        for weight in trainer.model.parameters():
            weight.main_grad.copy_(size * torch.randn(weight.shape, generator=generator))
        norms.append(float(update()))
    mains = [main.detach().flatten() for group in trainer.adam.param_groups for main in group["params"]]
    return (
        norms,
        torch.cat(mains),
        torch.cat([weight.detach().float().flatten() for weight in trainer.model.parameters()]),
    )


@pytest.mark.parametrize(("clip_grad", "sharded"), [(1.0, False), (0.0, False), (1.0, True)])
def test_it_clips_and_steps_as_megatron_does(tmp_path, clip_grad, sharded):
    arguments = Arguments(
        data=tmp_path, out=tmp_path, steps=10, preset="tiny", clip_grad=clip_grad, use_distributed_optimizer=sharded
    )
    with join_job() as groups:
        ours, stock = (Trainer(build_model(preset("tiny"), 0, groups), arguments, arguments.schedule(1)) for _ in "ab")
        if isinstance(stock.adam, torch.optim.AdamW):
            for group in stock.adam.param_groups:
                group["fused"] = None
        norms, mains, weights = updates(ours, ours._update)
        stock_norms, stock_mains, stock_weights = updates(stock, lambda: stock.optimizer.step()[1])
    assert norms == pytest.approx(stock_norms, rel=1e-5)
    torch.testing.assert_close(mains, stock_mains, rtol=1e-5, atol=1e-6)
    torch.testing.assert_close(weights, stock_weights, rtol=2**-7, atol=1e-6)
