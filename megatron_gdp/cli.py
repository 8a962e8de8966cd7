"""The `megatron-gdp` command."""

import io
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Annotated, Literal

import tyro

from .data.command import PrepareData
from .determinism.command import Determinism

BAD_USAGE, INTERRUPTED, BROKEN_PIPE = 2, 130, 141


def _refuse(error: Exception) -> int:
    print(f"error: {error}", file=sys.stderr)
    return BAD_USAGE


@dataclass(frozen=True)
class Generate:
    """Continue a prompt, and print the text as it comes."""

    model: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="MODEL")]
    """A checkpoint, the --out folder of a training run, or a Hugging Face folder or name."""
    prompt: str = "The"
    """The text to continue. It is printed first, except with --chat."""
    chat: bool = False
    """Send the prompt as a user's message in the model's chat template, and print the answer."""
    system: str | None = None
    """A system message before it. Implies --chat."""
    max_tokens: int = 256
    """The most tokens to add."""
    temperature: float = 0.8
    """0 takes the most likely token."""
    top_k: int = 0
    """Draw from this many tokens; 0 keeps all."""
    top_p: float = 1.0
    """Draw from the most likely tokens that hold this share of the probability."""
    min_p: float = 0.0
    """Drop tokens less likely than this share of the most likely one."""
    repetition_penalty: float = 1.0
    """Above 1, tokens of the prompt and the output become less likely."""
    presence_penalty: float = 0.0
    """Taken from the logit of each token that is in the output."""
    frequency_penalty: float = 0.0
    """Likewise, once for each time that it is."""
    ignore_eos: bool = False
    """Go on past the model's end tokens."""
    seed: int | None = None
    """Repeats an earlier run. By default one is drawn, and printed at the end."""
    stop: tuple[str, ...] = ()
    """End before any of these strings."""
    drafter: Literal["ngram"] | None = None
    """Guess tokens ahead. The text stays the same."""
    num_speculative_tokens: int = 3
    """Drafts in each step."""
    max_context: int | None = None
    """The most tokens that prompt and output may hold together. Default: 8192, or the model's limit if lower."""

    def run(self) -> int:
        # Imported here so that --help does not wait for PyTorch.
        from .inference import LLM, SamplingParams

        chat = self.chat or self.system is not None
        try:
            names = {field.name for field in fields(SamplingParams)}
            params = SamplingParams(**{name: value for name, value in vars(self).items() if name in names})
            llm = LLM(
                self.model,
                drafter=self.drafter,
                num_speculative_tokens=self.num_speculative_tokens,
                max_requests=1,
                prefix_caching=False,
                max_context=self.max_context,
            )
            if llm.tokenizer is None:
                raise ValueError(f"{self.model} has no tokenizer; train with --tokenizer-model, or give LLM token ids")
            turns = {"system": self.system, "user": self.prompt}
            messages = [{"role": role, "content": text} for role, text in turns.items() if text is not None]
            deltas = llm.stream([llm.tokenizer.chat_prompt(messages) if chat else self.prompt], params)
        except (OSError, ValueError) as error:
            return _refuse(error)
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")  # a model may write what the terminal's encoding lacks
        print("" if chat else self.prompt, end="", flush=True)
        for delta in deltas:
            print(delta.text, end="", flush=True)
        print(flush=True)
        print(f"[{llm.stats.generated_tokens} tokens, {delta.finish_reason}, seed {delta.seed}]", file=sys.stderr)
        return 0


@dataclass(frozen=True)
class Convert:
    """Turn a Hugging Face model into a megatron-gdp checkpoint, or the reverse."""

    source: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="SOURCE")]
    """A Hugging Face folder or name, a checkpoint, or the --out folder of a training run."""
    target: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="TARGET")]
    """A new or empty folder, which gets the other format."""

    def run(self) -> int:
        from .models import convert_checkpoint

        try:
            written = convert_checkpoint(self.source, self.target)
        except (OSError, ValueError) as error:
            return _refuse(error)
        print(f"Wrote the {written} checkpoint {self.target}")
        return 0


def main(arguments: Sequence[str] | None = None) -> int:
    command = tyro.extras.subcommand_cli_from_dict(
        {"generate": Generate, "convert": Convert, "prepare-data": PrepareData, "determinism": Determinism},
        prog="megatron-gdp",
        description="Gated delta product models. Train one with torchrun -m megatron_gdp.training.",
        args=arguments,
        config=(tyro.conf.OmitSubcommandPrefixes, tyro.conf.OmitArgPrefixes),
    )
    try:
        return command.run()
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return INTERRUPTED
    except BrokenPipeError:
        # The reader left, as `head` does. Python flushes stdout once more when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return BROKEN_PIPE
