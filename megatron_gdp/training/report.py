"""What a run shows and records: a progress bar or plain lines, TensorBoard curves, and summary.json."""

import json
import statistics
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from torch.utils.tensorboard import SummaryWriter

from .trainer import HeadFigures, StepResult

SUMMARY_FILE = "summary.json"


def _by_depth(heads: HeadFigures) -> str:
    return "".join(
        f"\n  {name:<6}  loss {' '.join(f'{loss:.3f}' for loss in figures['loss'])}"
        f"  accuracy {' '.join(f'{share:.1%}' for share in figures['accuracy'])}"
        for name, figures in heads.items()
    )


class Report:
    """Kept by the first rank. `facts` are known at the start and head the summary; `history` is a resumed run's."""

    def __init__(
        self, folder: Path, steps: int, interval: int, facts: dict[str, Any], history: dict[str, Any] | None = None
    ) -> None:
        self._folder, self._steps, self._interval = folder, steps, interval
        self._tokens_a_step = facts["tokens_per_step"]
        history = history or {"summary": {"steps": 0, "train": [], "validation": []}, "losses": [], "seconds": 0.0}
        self._summary: dict[str, Any] = {"checkpoint": None} | facts | history["summary"]
        self._losses: list[float] = history["losses"]  # of the steps since the last entry
        self._heads: list[HeadFigures] = history.get("heads", [])
        self._seconds: float = history["seconds"]
        done = self._summary["steps"]
        # TensorBoard hides what an earlier process recorded after its last checkpoint.
        self._curves = SummaryWriter(str(folder / "tensorboard"), purge_step=done + 1)
        console = Console(highlight=False, markup=False, soft_wrap=True)
        columns = MofNCompleteColumn(), BarColumn(), TextColumn("{task.description}"), TimeRemainingColumn()
        self._bar = Progress(*columns, console=console, disable=not console.is_terminal)
        self._task = self._bar.add_task("", total=steps, completed=done)
        self._bar.start()

    def say(self, line: str) -> None:
        self._bar.console.print(line)

    def trained(self, step: int, result: StepResult, seconds: float) -> None:
        self._losses.append(result.loss)
        self._heads.append(result.heads)
        self._seconds += seconds
        self._summary["steps"] = step
        loss, speed = statistics.fmean(self._losses), len(self._losses) * self._tokens_a_step / self._seconds
        status = f"loss {loss:.4f}  lr {result.learning_rate:.2e}  {speed:,.0f} tokens/s"
        self._bar.update(self._task, completed=step, description=status)
        scalars = {name: value for name, value in vars(result).items() if name != "heads"}
        self._plot("train", step, scalars | {"tokens_per_second": self._tokens_a_step / seconds}, result.heads)
        if step % self._interval == 0 or step == self._steps:
            heads = {
                name: {kind: np.mean([each[name][kind] for each in self._heads], 0).tolist() for kind in figures}
                for name, figures in result.heads.items()
            }
            self._summary["train"].append({"step": step, "loss": loss, "tokens_per_second": round(speed)} | heads)
            self._losses, self._heads, self._seconds = [], [], 0.0
            if self._bar.disable:
                self.say(f"step {step}/{self._steps}  {status}{_by_depth(heads)}")

    def validated(self, step: int, loss: float, heads: HeadFigures) -> None:
        self._plot("validation", step, {"loss": loss}, heads)
        self._summary["validation"].append({"step": step, "loss": loss} | heads)
        self.say(f"step {step}/{self._steps}  validation loss {loss:.4f}{_by_depth(heads)}")
        self._write_summary()

    def _plot(self, section: str, step: int, scalars: dict[str, float], heads: HeadFigures) -> None:
        for name, value in scalars.items():
            self._curves.add_scalar(f"{section}/{name}", value, step)
        for name, figures in heads.items():
            for kind, values in figures.items():
                for depth, value in enumerate(values, 1):
                    self._curves.add_scalar(f"{section}_{name}/{kind}_{depth}", value, step)

    def history(self) -> dict[str, Any]:
        """What a checkpoint keeps, so that a resumed run's records read as one."""
        self._curves.flush()
        summary = {key: self._summary[key] for key in ("steps", "train", "validation")}
        return {"summary": summary, "losses": self._losses, "heads": self._heads, "seconds": self._seconds}

    def saved(self, checkpoint: Path) -> None:
        self._summary["checkpoint"] = checkpoint.name
        self.say(f"saved {checkpoint}")
        self._write_summary()

    def close(self) -> None:
        if not self._bar.disable:
            self._bar.stop()
        self._curves.close()
        self._write_summary()

    def _write_summary(self) -> None:
        partial = self._folder / f".{SUMMARY_FILE}.partial"
        partial.write_text(json.dumps(self._summary, indent=1) + "\n")
        partial.replace(self._folder / SUMMARY_FILE)
