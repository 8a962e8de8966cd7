import json
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch

from megatron_gdp.models import load_checkpoint
from megatron_gdp.training.command import main

SMALL = ["--seq-length", "32", "--micro-batch-size", "4", "--eval-iters", "1"]


@dataclass(frozen=True)
class Run:
    """A small training run and what it left in its folder. Later flags override earlier ones."""

    out: Path
    flags: list[str]

    def train(self, *more):
        return main([*self.flags, *map(str, more)])

    @property
    def summary(self):
        return json.loads((self.out / "summary.json").read_text())

    @property
    def losses(self):
        return [entry["loss"] for kind in ("train", "validation") for entry in self.summary[kind]]

    @property
    def checkpoints(self):
        return sorted(int(path.name.removeprefix("iter_")) for path in self.out.glob("iter_*"))

    def assert_same_bits(self, other):
        assert self.losses == other.losses
        ours, theirs = (dict(load_checkpoint(run.out)[0].named_parameters()) for run in (self, other))
        assert [name for name in ours if not torch.equal(ours[name], theirs[name])] == []


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "text.txt"
    path.write_text("\n".join(topics.values())[:40_000].replace("\n\n", "\n<|endoftext|>\n"), "utf-8")
    return path


@pytest.fixture(scope="session")
def new_run(text, tmp_path_factory):
    def make(steps, *more):
        out = tmp_path_factory.mktemp("run") / "out"
        return Run(out, list(map(str, ["--data", text, "--out", out, "--steps", steps, *SMALL, *more])))

    return make
