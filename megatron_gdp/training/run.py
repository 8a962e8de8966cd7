"""A whole run: check every input, then train, validate and save."""

import contextlib
import dataclasses
import time
from pathlib import Path

import torch.distributed as dist

from ..models import ByteTokenizer, HuggingFaceTokenizer, ModelConfig, Tokenizer, build_model, preset, save_checkpoint
from ..models.checkpoint import check_unused, step_folder
from .arguments import Arguments
from .batches import build_rows, micro_batches
from .corpus import Corpus, is_indexed, read_corpus, unigram_entropy
from .ranks import join_job, world_size
from .report import Report
from .trainer import Trainer


def _choose_model(arguments: Arguments) -> tuple[ModelConfig, Tokenizer]:
    config = preset(arguments.preset)
    tokenizer: Tokenizer = ByteTokenizer()
    if arguments.tokenizer_model is not None:
        tokenizer = HuggingFaceTokenizer.load(arguments.tokenizer_model, arguments.eos_token)
        config = dataclasses.replace(config, vocab_size=tokenizer.vocab_size)
    flags = {name: value for name, value in vars(arguments).items() if name in vars(config) and value is not None}
    config = dataclasses.replace(config, **flags)
    if config.vocab_size < tokenizer.vocab_size:
        raise ValueError(
            f"--vocab-size is {config.vocab_size}; expected at least the tokenizer's {tokenizer.vocab_size}"
        )
    return config, tokenizer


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


def train(arguments: Arguments) -> None:
    # Every rank reads and checks the inputs before any waits for another, so a bad one hangs none and writes nothing.
    schedule, steps = arguments.schedule(world_size()), arguments.steps
    check_unused(arguments.out)
    config, tokenizer = _choose_model(arguments)
    corpus = read_corpus(arguments.data, tokenizer, arguments.encoding, arguments.document_separator)
    training, validation = _split(corpus, arguments, schedule.seq_length)
    entropy = unigram_entropy(corpus.count_tokens(config.vocab_size))
    # A dataset's ids are taken for bytes only by a model that has no others.
    foreign_ids = is_indexed(arguments.data) and config.vocab_size > tokenizer.vocab_size
    saved_tokenizer = None if foreign_ids and arguments.tokenizer_model is None else tokenizer
    training_rows = build_rows(training, schedule.seq_length, arguments.seed, steps * schedule.global_batch_size)
    validation_rows = None if validation is None else build_rows(validation, schedule.seq_length, arguments.seed, None)
    tokens_a_step = schedule.global_batch_size * schedule.seq_length
    flags = {name: str(value) if isinstance(value, Path) else value for name, value in vars(arguments).items()}

    with join_job() as groups, contextlib.ExitStack() as stack:
        model = build_model(config, arguments.seed, groups)
        trainer = Trainer(model, arguments, schedule)
        share = schedule.micro_batch_size, groups.dp.rank(), groups.dp.size()
        batches = micro_batches(training_rows, *share)
        report = None
        if dist.get_rank() == 0:
            parameters = sum(parameter.numel() for parameter in model.parameters())
            facts = {"parameters": parameters, "tokens_per_step": tokens_a_step, "unigram_entropy": entropy}
            report = Report(arguments.out, steps, tokens_a_step, arguments.log_interval, facts)
            stack.callback(report.close)
            report.say(
                f"{parameters:,} parameters on {world_size()} x {model.output_weight.device.type}; "
                f"{steps * tokens_a_step / len(training.tokens):.2f} epochs of {len(training.tokens):,} tokens "
                f"in {len(training.sequence_lengths):,} document(s), unigram entropy {entropy:.3f}"
            )
        for step in range(1, steps + 1):
            start = time.perf_counter()
            result = trainer.step(batches)
            if report:
                report.trained(step, result, time.perf_counter() - start)
            if validation_rows is not None and (step % arguments.eval_interval == 0 or step == steps):
                rows = min(len(validation_rows), arguments.eval_iters * schedule.global_batch_size)
                loss = trainer.validate(micro_batches(validation_rows, *share), rows)
                if report:
                    report.validated(step, loss)
            if step % (arguments.save_interval or steps) == 0 or step == steps:
                folder = step_folder(arguments.out, step)
                progress = {"step": step, "consumed_rows": step * schedule.global_batch_size}
                save_checkpoint(model, saved_tokenizer, folder, progress | {"arguments": flags | vars(schedule)})
                if report:
                    report.saved(folder)
