"""A whole training step, as this package's trainer runs it, and how it and the peer's are timed."""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable
from pathlib import Path

import torch
from megatron.core.process_groups_config import ProcessGroupCollection

from megatron_gdp.training.arguments import Arguments
from megatron_gdp.training.batches import MicroBatch
from megatron_gdp.training.ranks import join_job
from megatron_gdp.training.trainer import Trainer

from .inputs import offsets, prompts
from .models import model_config, our_model
from .timing import Subject, sample

ARGUMENTS = Arguments(data=Path(), out=Path(), steps=1000, preset="800m")
SCHEDULE = ARGUMENTS.schedule(1)

_job = contextlib.ExitStack()


@functools.cache
def groups() -> ProcessGroupCollection:
    return _job.enter_context(join_job())


def rows() -> tuple[torch.Tensor, torch.Tensor]:
    """The tokens and the labels of a step, [rows, seq_length]."""
    text = torch.tensor(prompts(SCHEDULE.global_batch_size, SCHEDULE.seq_length + 1))
    return text[:, :-1].contiguous(), text[:, 1:].contiguous()


def stepped(step: Callable[[], float], model: torch.nn.Module, earlier_bytes: int) -> Subject:
    """`step` returns the loss. The first layer's gradient depends on all of the forward and the backward.

    `earlier_bytes` were allocated before the model, and are not counted.
    """
    facts = {"loss": step(), "sample": sample(model.decoder.layers[0].mixer.out_proj.weight.main_grad), "graph": False}
    torch.cuda.reset_peak_memory_stats()
    step()
    facts["peak_mib"] = (torch.cuda.max_memory_allocated() - earlier_bytes) / 2**20

    def timed(index: int) -> float:
        step()  # takes back the memory that the other contender has used meanwhile
        torch.cuda.synchronize()
        start = time.perf_counter()
        step()
        torch.cuda.synchronize()
        elapsed = time.perf_counter() - start
        torch.cuda.empty_cache()
        return 1e6 * elapsed

    return Subject(timed, facts)


def ours(pattern: str) -> Subject:
    earlier_bytes, model = torch.cuda.memory_allocated(), our_model(model_config(pattern), groups())
    trainer, (tokens, labels) = Trainer(model, ARGUMENTS, SCHEDULE), rows()
    starts = offsets((SCHEDULE.seq_length,) * len(tokens))
    batches = itertools.repeat(MicroBatch(tokens.view(1, -1), labels.view(1, -1), starts))
    return stepped(lambda: trainer.step(batches).loss, model, earlier_bytes)
