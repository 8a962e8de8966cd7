"""What a run shows and records: a progress bar or plain lines, TensorBoard curves, and summary.json."""

import json
import statistics
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from torch.utils.tensorboard import SummaryWriter

from .trainer import StepResult

SUMMARY_FILE = "summary.json"


class Report:
    """Kept by the first rank. `facts` are known at the start, and head the summary."""

    def __init__(self, folder: Path, steps: int, tokens_a_step: int, interval: int, facts: dict[str, Any]) -> None:
        self._folder, self._steps, self._tokens_a_step, self._interval = folder, steps, tokens_a_step, interval
        self._summary: dict[str, Any] = facts | {"steps": 0, "train": [], "validation": [], "checkpoint": None}
        self._losses: list[float] = []
        self._seconds = 0.0
        # Of two runs started into one folder, the second stops here.
        (folder / "tensorboard").mkdir(parents=True)
        self._curves = SummaryWriter(str(folder / "tensorboard"))
        console = Console(highlight=False, markup=False, soft_wrap=True)
        columns = MofNCompleteColumn(), BarColumn(), TextColumn("{task.description}"), TimeRemainingColumn()
        self._bar = Progress(*columns, console=console, disable=not console.is_terminal)
        self._task = self._bar.add_task("", total=steps)
        self._bar.start()

    def say(self, line: str) -> None:
        self._bar.console.print(line)

    def trained(self, step: int, result: StepResult, seconds: float) -> None:
        self._losses.append(result.loss)
        self._seconds += seconds
        self._summary["steps"] = step
        loss, speed = statistics.fmean(self._losses), len(self._losses) * self._tokens_a_step / self._seconds
        status = f"loss {loss:.4f}  lr {result.learning_rate:.2e}  {speed:,.0f} tokens/s"
        self._bar.update(self._task, completed=step, description=status)
        for name, value in (vars(result) | {"tokens_per_second": self._tokens_a_step / seconds}).items():
            self._curves.add_scalar(f"train/{name}", value, step)
        if step % self._interval == 0 or step == self._steps:
            self._summary["train"].append({"step": step, "loss": loss, "tokens_per_second": round(speed)})
            self._losses, self._seconds = [], 0.0
            if self._bar.disable:
                self.say(f"step {step}/{self._steps}  {status}")

    def validated(self, step: int, loss: float) -> None:
        self._curves.add_scalar("validation/loss", loss, step)
        self._summary["validation"].append({"step": step, "loss": loss})
        self.say(f"step {step}/{self._steps}  validation loss {loss:.4f}")
        self._write_summary()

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
