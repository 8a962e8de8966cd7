"""A whole run: check every input, then train, validate and save."""

import contextlib
import functools
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.distributed as dist
from megatron.core.datasets.gpt_dataset import GPTDataset

from ..data.options import require
from ..models import Tokenizer, save_checkpoint
from ..models.checkpoint import step_folder
from ..models.groups import splits
from ..models.model import split_model
from ..models.shards import split_settings
from .arguments import Arguments
from .batches import build_rows, micro_batches
from .corpus import Corpus, read_corpus, unigram_entropy
from .ranks import choose_gpu, failing_together, join_job, world_size
from .report import Report
from .resume import RANKS, Record, Resumption, claim, find_resumption, machine, settings
from .signals import stop_requests
from .start import choose_start
from .state import generators, read_state, write_state
from .trainer import Trainer


def _split(corpus: Corpus, arguments: Arguments, seq_length: int) -> tuple[Corpus, Corpus | None]:
    total = len(corpus.tokens)
    training_share, validation_share = arguments.shares()
    cut, end = round(total * training_share), min(total, round(total * (training_share + validation_share)))
    training, validation = corpus.part(0, cut), corpus.part(cut, end)
    if cut < seq_length or training.targets == 0:
        raise ValueError(
            f"{arguments.data} has too little text: {cut} tokens for training in {len(training.sequence_lengths)} "
            f"document(s); expected at least --seq-length, {seq_length}, and a document of 2 or more"
        )
    if validation_share > 0 and validation.targets == 0:
        raise ValueError(
            f"--split {arguments.split} leaves nothing to validate on among {total} tokens; "
            "raise its second share, or pass --split 100,0"
        )
    return training, validation if validation_share > 0 else None


@dataclass(frozen=True)
class _Loop:
    arguments: Arguments
    trainer: Trainer
    tokenizer: Tokenizer | None
    data: dict[str, Any]
    report: Report | None  # on the first rank

    def run(self, training: GPTDataset, validation: GPTDataset | None, done: int) -> int:
        arguments, trainer, schedule, report = self.arguments, self.trainer, self.trainer.schedule, self.report
        share = schedule.micro_batch_size, trainer.groups.dp.rank(), trainer.groups.dp.size()
        batches = micro_batches(training, *share, start=done * schedule.global_batch_size)
        with stop_requests(trainer.device) as requested:
            for step in range(done + 1, arguments.steps + 1):
                began, last = time.perf_counter(), step == arguments.steps
                result = trainer.step(batches)
                if report:
                    report.trained(step, result, time.perf_counter() - began)
                if validation is not None and (step % arguments.eval_interval == 0 or last):
                    rows = min(len(validation), arguments.eval_iters * schedule.global_batch_size)
                    loss, heads = trainer.validate(micro_batches(validation, *share), rows)
                    if report:
                        report.validated(step, loss, heads)
                leaves = last or step % (arguments.exit_interval or arguments.steps) == 0
                due = leaves or step % (arguments.save_interval or arguments.steps) == 0
                if due:
                    self._save(step)
                # Asked after a save, so that a signal during one costs no further step and save.
                signal = requested()
                if signal and not due:
                    self._save(step)
                if (signal or leaves) and not last:
                    if report:
                        report.say(f"stopped after step {step}; resume with the same flags and --load {arguments.out}")
                    return 128 + signal if signal else 0
        return 0

    def _save(self, step: int) -> None:
        self.trainer.check_weights()
        schedule, folder = self.trainer.schedule, step_folder(self.arguments.out, step)
        flags = {name: str(value) if isinstance(value, Path) else value for name, value in vars(self.arguments).items()}
        about = {"step": step, "consumed_rows": step * schedule.global_batch_size, "arguments": flags | vars(schedule)}
        add_state = functools.partial(self._add_state, step)
        save_checkpoint(self.trainer.model.module, self.tokenizer, folder, about, add_files=add_state)
        if self.report:
            self.report.saved(folder)

    def _add_state(self, step: int, folder: Path) -> None:
        # It is six times the size of the weights, and a finished run has no use for it.
        if step < self.arguments.steps:
            write_state(self.trainer, folder)
        if self.report:
            deciding = settings(self.arguments, self.trainer.schedule)
            Record(step, deciding, self.data, machine(), self.report.history()).write(folder)


def _open_report(arguments: Arguments, facts: dict[str, Any], resumed: Resumption | None) -> Report:
    if resumed is None:
        return Report(arguments.out, arguments.steps, arguments.log_interval, facts)
    record, latest = resumed.record, {"checkpoint": resumed.folder.name} if resumed.in_place else {}
    report = Report(arguments.out, arguments.steps, arguments.log_interval, facts | latest, record.history)
    report.say(f"{resumed.folder} has done {record.step} of {arguments.steps} steps")
    if record.machine != machine() and record.step < arguments.steps:
        report.say(f"it ran with {record.machine}, and this is {machine()}, so bits may differ from an unbroken run's")
    if resumed.moves and record.step < arguments.steps:
        report.say(f"{', '.join(resumed.moves)}, so gradients are summed in another order than in an unbroken run")
    return report


def train(arguments: Arguments) -> int:
    """Returns the exit status: 0, or 128 plus the signal that stopped the run."""
    # Every rank reads and checks the inputs before any waits for another, so a bad one hangs none and writes nothing.
    schedule, steps = arguments.schedule(world_size()), arguments.steps
    choose_gpu()
    resumed = find_resumption(arguments, schedule)
    start = choose_start(arguments, resumed.folder if resumed else None)
    split_settings(start.config, arguments.parallel_sizes, arguments.sequence_parallel)
    longest = start.config.max_position_embeddings or schedule.seq_length
    wanted = f"at most the model's {longest}, or a larger --max-position-embeddings"
    require("seq_length", schedule.seq_length, schedule.seq_length <= longest, wanted)
    corpus = read_corpus(arguments.data, start.tokenizer, arguments)
    training, validation = _split(corpus, arguments, schedule.seq_length)
    counts, digest = corpus.survey(start.config.vocab_size)
    data = {"tokens": len(corpus.tokens), "documents": len(corpus.sequence_lengths), "digest": digest}
    if resumed:
        resumed.check_data(data, arguments.data)
    training_rows = build_rows(training, schedule.seq_length, arguments.seed, steps * schedule.global_batch_size)
    validation_rows = None if validation is None else build_rows(validation, schedule.seq_length, arguments.seed, None)
    tokens_a_step, entropy = schedule.global_batch_size * schedule.seq_length, unigram_entropy(counts)

    with join_job(**arguments.parallel_sizes) as groups, contextlib.ExitStack() as stack:
        model = start.build(arguments.seed, None if splits(groups) else groups)
        parameters = sum(parameter.numel() for parameter in model.parameters())
        if splits(groups):
            model = split_model(model, groups, sequence_parallel=arguments.sequence_parallel)
        trainer = Trainer(model, arguments, schedule)
        for generator in generators().values():
            generator.manual_seed(arguments.seed + dist.get_rank())
        done = resumed.record.step if resumed else 0
        if resumed and done < steps:
            with failing_together():
                read_state(trainer, resumed.folder, done, resumed.record.settings[RANKS] if resumed.moves else None)
        with failing_together():
            if dist.get_rank() == 0:
                stack.enter_context(claim(arguments.out, resumed))
        report = None
        if dist.get_rank() == 0:
            facts = {"parameters": parameters, "tokens_per_step": tokens_a_step, "unigram_entropy": entropy}
            report = _open_report(arguments, facts, resumed)
            stack.callback(report.close)
            report.say(
                f"{parameters:,} parameters on {world_size()} x {trainer.device.type}; "
                f"{steps * tokens_a_step / len(training.tokens):.2f} epochs of {len(training.tokens):,} tokens "
                f"in {len(training.sequence_lengths):,} document(s), unigram entropy {entropy:.3f}"
            )
            if trainer.objective.frozen:
                trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
                report.say(f"{trained:,} of them are trained, in {' and '.join(trainer.objective.heads)}")
        return _Loop(arguments, trainer, start.tokenizer, data, report).run(training_rows, validation_rows, done)
