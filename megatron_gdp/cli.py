"""The `megatron-gdp` command."""

import inspect
import io
import json
import os
import signal
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, cast

import tyro

from .data.command import PrepareData
from .data.options import TextOptions
from .determinism.command import Determinism
from .flags import one_line_errors
from .server import EngineFailure, Server, ServerOptions

if TYPE_CHECKING:
    from .inference import LLM

FAILED, BAD_USAGE, INTERRUPTED, BROKEN_PIPE = 1, 2, 130, 141
BATCH = 256
REPORTED = ("text", "finish_reason", "seed")


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    model: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="MODEL")]
    """A checkpoint, the --out folder of a training run, or a Hugging Face folder or name."""
    drafter: Literal["ngram", "mtp", "eagle", "dspark"] | None = None
    """Guess tokens ahead. The text stays the same. All but ngram need their head in the checkpoint."""
    num_speculative_tokens: int = 3
    """Drafts in each step."""
    draft_topk: int = 1
    """Above 1, the drafts of mtp and eagle form a tree."""
    adaptive_drafts: bool = True
    """Verify fewer drafts while load or poor acceptance would make them cost time."""
    max_context: int | None = None
    """The most tokens that prompt and output may hold together. Default: 8192, or the model's limit if lower."""

    def _flags_of(self, function: Callable[..., object]) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name in inspect.signature(function).parameters}

    def _open(self, **options: Any) -> "LLM":
        from .inference import LLM  # imported late, so that --help does not wait for PyTorch

        return LLM(**self._flags_of(LLM), **options)


@dataclass(frozen=True, kw_only=True)
class Generate(ModelOptions):
    """Continue a prompt, and print the text as it comes."""

    prompt: str | None = None
    """The text to continue. It is printed first, except with --chat. Default: "The"."""
    prompt_file: Path | None = None
    """The same from a text file, without its last newline."""
    prompts: Path | None = None
    """A batch: each line of a text file, or each record of JSON Lines or Parquet. Prints a line of JSON for each."""
    json_key: str = "text"
    """The JSON key, or the Parquet column, that holds a prompt."""
    encoding: str = "utf-8"
    """The encoding of these files."""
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

    def _texts(self) -> list[str]:
        from .data.prompts import read_prompts

        if sum(source is not None for source in (self.prompt, self.prompt_file, self.prompts)) > 1:
            raise ValueError("more than one of --prompt, --prompt-file and --prompts was given; expected one")
        if file := self.prompt_file or self.prompts:
            return read_prompts(file, TextOptions(**self._flags_of(TextOptions)), whole=self.prompts is None)
        return ["The" if self.prompt is None else self.prompt]

    def run(self) -> int:
        texts, chat = self._texts(), self.chat or self.system is not None
        from .inference import SamplingParams

        params = SamplingParams(**self._flags_of(SamplingParams))
        llm = self._open(max_requests=min(len(texts), BATCH), prefix_caching=len(texts) > 1)
        if llm.tokenizer is None:
            raise ValueError(f"{self.model} has no tokenizer; train with --tokenizer-model, or give LLM token ids")
        system = [] if self.system is None else [{"role": "system", "content": self.system}]
        prompts = [
            llm.tokenizer.chat_prompt([*system, {"role": "user", "content": text}]) if chat else text for text in texts
        ]
        if self.prompts is not None:
            for text, done in zip(texts, llm.generate(prompts, params), strict=True):
                print(json.dumps({"prompt": text} | {name: getattr(done, name) for name in REPORTED}))
            return 0
        deltas = llm.stream(prompts, params)
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")  # a model may write what the terminal's encoding lacks
        print("" if chat else texts[0], end="", flush=True)
        for delta in deltas:
            print(delta.text, end="", flush=True)
        print(flush=True)
        print(f"[{llm.stats.generated_tokens} tokens, {delta.finish_reason}, seed {delta.seed}]", file=sys.stderr)
        return 0


@dataclass(frozen=True, kw_only=True)
class Serve(ServerOptions, ModelOptions):
    """Answer OpenAI's completion and chat requests over HTTP."""

    served_model_name: str | None = None
    """The name that requests give as their model. Default: MODEL."""
    max_requests: int = 256
    """Samples that run at once."""
    max_tokens_per_step: int = 8192
    """Rows in a step. Fewer keep streams smooth while long prompts arrive."""
    prefix_caching: bool = True
    """Reuse the work on the start of a prompt that an earlier one shared."""
    cuda_graphs: bool = True
    """Replay steps from CUDA graphs."""
    memory_fraction: float = 0.8
    """The most of the GPU's free memory that state, keys and values take."""
    kv_cache_tokens: int | None = None
    """The size of the page pool. Default: from the memory."""
    state_snapshots: int | None = None
    """Prefixes whose recurrent state can be cached. Default: from the memory."""

    def run(self) -> int:
        name = self.served_model_name or self.model
        with Server(ServerOptions(**self._flags_of(ServerOptions))) as server:

            def stop(number: int, frame: object) -> None:
                if server.draining:
                    raise KeyboardInterrupt
                server.drain()

            def ready() -> None:
                for number in (signal.SIGTERM, signal.SIGINT):
                    signal.signal(number, stop)
                print(f"Serving {name} at {server.url}/v1", flush=True)

            server.run(self._open(), name, ready)
        return 0


@dataclass(frozen=True)
class Convert:
    """Turn a Hugging Face or Megatron-LM model into a megatron-gdp checkpoint, or the reverse.

    Weights, configuration and a Hugging Face tokenizer carry over. Optimizer state does not.
    """

    source: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="SOURCE")]
    """A Hugging Face folder or name, our checkpoint or Megatron-LM's, or the folder of a training run."""
    target: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="TARGET")]
    """A new or empty folder."""
    to: Literal["megatron-gdp", "huggingface", "megatron-lm", "megatron-lm-local"] | None = None
    """The format to write. Default: huggingface from a megatron-gdp checkpoint, and megatron-gdp from any other."""

    def run(self) -> int:
        from .models.checkpoint import FLAGS_FILE, checkpoint_format, convert_checkpoint

        written = convert_checkpoint(self.source, self.target, self.to)
        print(f"Wrote the {written} checkpoint {self.target}")
        if checkpoint_format(self.source) == "megatron-lm":
            print("It holds the model of Megatron-LM's checkpoint, without the state of its optimizer and its run")
        if written == "Megatron-LM":
            print(f"Load it with --pretrained-checkpoint {self.target} and the flags in its {FLAGS_FILE}")
        return 0


COMMANDS = {
    "generate": Generate,
    "serve": Serve,
    "convert": Convert,
    "prepare-data": PrepareData,
    "determinism": Determinism,
}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        with one_line_errors(COMMANDS, arguments):
            command = tyro.extras.subcommand_cli_from_dict(
                cast(dict[str, Callable[..., Any]], COMMANDS),
                prog="megatron-gdp",
                description="Gated delta product models. Train one with torchrun -m megatron_gdp.training.",
                args=arguments,
                config=(tyro.conf.OmitSubcommandPrefixes, tyro.conf.OmitArgPrefixes),
            )
        return command.run()
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return INTERRUPTED
    except BrokenPipeError:
        # The reader left, as `head` does. Python flushes stdout once more when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return BROKEN_PIPE
    except (OSError, ValueError, EngineFailure) as error:
        print("error:", *str(error).splitlines(), file=sys.stderr)
        return FAILED if isinstance(error, EngineFailure) else BAD_USAGE
