"""Train a small model on English text, generate from it, and show that the training forward gives the same bits."""

import json
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import tyro

from megatron_gdp import LLM, SamplingParams

PROMPTS = [
    "The ",
    "A class definition ",
    "If the object is ",
    "When an exception is raised, ",
    "The following methods can be defined to ",
    "Return a copy of the string ",
    "A function call ",
    "Note that the ",
]
SLOTS, DRAFTS = 3, 3


def train(folder: Path, steps: int) -> Path:
    text, out = folder / "text.txt", folder / "model"
    # Python's reference manual, without the indentation and line breaks that it is laid out with.
    paragraphs = (" ".join(paragraph.split()) for topic in topics.values() for paragraph in topic.split("\n\n"))
    text.write_text("\n".join(dict.fromkeys(paragraphs)), "utf-8")
    # Port 0 takes any free one, so that two demos can run side by side.
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=1", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    flags = ["--preset=tiny", f"--data={text}", f"--steps={steps}", f"--out={out}", "--log-interval=25"]
    if status := subprocess.run([*torchrun, "-m", "megatron_gdp.training", *flags]).returncode:
        sys.exit(f"training failed with status {status}")
    return out


def main(steps: int = 200, tokens: int = 100, runs: Path = Path("runs")) -> int:
    """Train, generate and rescore.

    Args:
        steps: Training steps.
        tokens: Tokens to generate for each prompt.
        runs: Where to make the run's folder.
    """
    runs.mkdir(parents=True, exist_ok=True)
    folder = runs / Path(tempfile.mkdtemp(prefix=time.strftime("demo-%Y%m%d-%H%M%S-"), dir=runs)).name
    print(f"1. Training on Python's reference manual, into {folder}", flush=True)
    out = train(folder, steps)

    print(
        f"\n2. Generating: {len(PROMPTS)} requests share {SLOTS} slots, with {DRAFTS} n-gram drafts a step", flush=True
    )
    llm = LLM(out, drafter="ngram", num_speculative_tokens=DRAFTS, max_requests=SLOTS, max_tokens_per_step=32)
    params = [SamplingParams(max_tokens=tokens, temperature=0.6, top_p=0.95, seed=i) for i in range(len(PROMPTS))]
    done = llm.generate(PROMPTS, params)
    for prompt, completion in zip(PROMPTS, done, strict=True):
        print(textwrap.fill(f"[{prompt}]{completion.text}", 110, initial_indent="  - ", subsequent_indent="    "))

    print("\n3. Rescoring with the training forward, autograd on", flush=True)
    scores = llm.score([completion.prompt_token_ids + completion.token_ids for completion in done])
    rescored = torch.cat([score[-len(one.token_ids) :] for score, one in zip(scores, done, strict=True)]).detach().cpu()
    generated = torch.tensor([logprob for completion in done for logprob in completion.logprobs])
    differing = int((rescored.view(torch.int32) != generated.view(torch.int32)).sum())

    summary, stats = json.loads((out / "summary.json").read_text()), llm.stats
    print(f"  device:                   {llm.context.device}")
    print(
        f"  final loss:               {summary['train'][-1]['loss']:.3f} nats a byte "
        f"(held out {summary['validation'][-1]['loss']:.3f}, unigram entropy {summary['unigram_entropy']:.3f})"
    )
    print(
        f"  accepted drafts per step: {stats.accepted_per_step:.2f} ({stats.accepted_tokens} of {stats.drafted_tokens})"
    )
    print(f"  differing logprobs:       {differing} of {len(generated)}")
    print(f'\nTry it: {Path(sys.executable)} -m megatron_gdp generate {out} --prompt "The "')
    return int(differing > 0)


if __name__ == "__main__":
    sys.exit(tyro.cli(main))
