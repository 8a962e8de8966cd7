"""Which checkpoint a run resumes, whether it is still the same run, and who may write to its folder."""

import contextlib
import dataclasses
import fcntl
import json
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..flags import flag
from ..layers.limits import GROUP_SIZES
from ..models.checkpoint import DESCRIPTION_FILE, latest_step
from ..models.files import check_unused, read_object
from .arguments import Arguments, Schedule
from .ranks import world_size

RECORD_FILE, RECORD_VERSION = "training_state.json", 1
LOCK_FILE = ".lock"
# Beside the schedule and the architecture. The flags that say how text is read count through the tokens they give.
DECIDING_FLAGS = (
    "pretrained_checkpoint steps seed split lr_decay_style weight_decay adam_beta1 adam_beta2 clip_grad "
    "use_distributed_optimizer mtp_loss_scaling_factor unroll_steps dspark_anchors"
)
# These may change, at the price of another order of sums. The values stand in for those that a record lacks.
RANKS = "the number of ranks"
LAYOUT = {RANKS: 1, flag("sequence_parallel"): False} | {flag(name): 1 for name in GROUP_SIZES.values()}


@dataclass(frozen=True)
class Record:
    """What a checkpoint knows of its run, apart from tensors."""

    step: int
    settings: dict[str, Any]
    data: dict[str, Any]
    machine: str
    history: dict[str, Any]

    def write(self, folder: Path) -> None:
        (folder / RECORD_FILE).write_text(json.dumps({"version": RECORD_VERSION} | dataclasses.asdict(self)) + "\n")


@dataclass(frozen=True)
class Resumption:
    folder: Path
    record: Record
    in_place: bool
    moves: list[str]  # how the ranks are laid out otherwise than they were

    def check_data(self, data: dict[str, Any], path: Path) -> None:
        if data != self.record.data:
            now, then = (
                "{tokens:,} tokens in {documents:,} document(s), digest {digest:.12}".format(**facts)
                for facts in (data, self.record.data)
            )
            raise ValueError(
                f"--data {path} gives {now}, and the run of {self.folder} had {then}; pass the same data and the same "
                "flags for reading it, or begin a new run with --pretrained-checkpoint"
            )


def settings(arguments: Arguments, schedule: Schedule) -> dict[str, Any]:
    """What decides a run's weights, under the names that a user knows."""
    chosen = {"preset": arguments.preset_name} | {name: getattr(arguments, name) for name in DECIDING_FLAGS.split()}
    chosen["drafters"] = " ".join(sorted(set(arguments.drafters))) or None
    chosen |= arguments.parallel_sizes | {"sequence_parallel": arguments.sequence_parallel}
    return {RANKS: world_size()} | {flag(name): v for name, v in (chosen | vars(schedule)).items()}


def machine() -> str:
    """What else the bits depend on. A change is reported and allowed, so that a run can move."""
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else f"{torch.get_num_threads()} CPU thread(s)"
    return f"torch {torch.__version__} on {device}"


def find_resumption(arguments: Arguments, schedule: Schedule) -> Resumption | None:
    """Also checks that --out may be written to."""
    load, out = arguments.load, arguments.out
    in_place = load is not None and load.resolve() == out.resolve()
    latest = latest_step(out) if out.is_dir() else None
    if not in_place and (out / LOCK_FILE).exists():
        raise ValueError(f"--out {out} already holds a run; choose another folder, or resume it with --load {out}")
    # A run that was killed before its first checkpoint leaves only its records.
    if not (in_place and (latest or (out / LOCK_FILE).exists())):
        check_unused(out)
    if load is None or (in_place and latest is None):
        return None
    folder = (latest_step(load) or load) if load.is_dir() else load
    record = _read_record(folder)
    before = LAYOUT | record.settings
    differences = {
        name: f"{name} is {value!r} and was {before.get(name)!r}"
        for name, value in settings(arguments, schedule).items()
        if value != before.get(name)
    }
    moves = [differences.pop(name) for name in LAYOUT if name in differences]
    if changes := list(differences.values()):
        raise ValueError(
            f"resuming {folder} would change the run: {', '.join(changes)}; pass what it had, "
            "or begin a new run with --pretrained-checkpoint"
        )
    if record.step == arguments.steps and not in_place:
        raise ValueError(f"--load {load} has finished its run; begin a new one from it with --pretrained-checkpoint")
    return Resumption(folder, record, in_place, moves)


def _read_record(folder: Path) -> Record:
    file = folder / RECORD_FILE
    if not file.is_file():
        found = "weights without training state" if (folder / DESCRIPTION_FILE).is_file() else "no checkpoint of a run"
        raise ValueError(f"--load finds {found} in {folder}; to start from weights, use --pretrained-checkpoint")
    try:
        fields = read_object(file)
        if (version := fields.pop("version")) != RECORD_VERSION:
            raise ValueError(f"it has version {version!r}, and this megatron-gdp reads version {RECORD_VERSION}")
        return Record(**fields)
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"cannot read {file}: {error}") from error


@contextlib.contextmanager
def claim(out: Path, resumption: Resumption | None) -> Iterator[None]:
    """Keep other runs out of the folder while this process lives, and delete what a killed save left there."""
    out.mkdir(parents=True, exist_ok=True)
    busy = ValueError(f"--out {out} is in use by another run; stop that one, or choose another folder")
    with (out / LOCK_FILE).open("a") as lock:
        with contextlib.suppress(OSError):  # some cluster file systems have no locks
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise busy from None
        latest = latest_step(out)
        if latest is not None and (resumption is None or not latest.samefile(resumption.folder)):
            raise busy
        for partial in out.glob(".iter_*.partial"):
            shutil.rmtree(partial)
        yield
