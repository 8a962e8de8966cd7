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
    """Kept by the first rank. `facts` are known at the start and head the summary; `history` is a resumed run's."""

    def __init__(
        self, folder: Path, steps: int, interval: int, facts: dict[str, Any], history: dict[str, Any] | None = None
    ) -> None:
        self._folder, self._steps, self._interval = folder, steps, interval
        self._tokens_a_step = facts["tokens_per_step"]
        history = history or {"summary": {"steps": 0, "train": [], "validation": []}, "losses": [], "seconds": 0.0}
        self._summary: dict[str, Any] = {"checkpoint": None} | facts | history["summary"]
        self._losses: list[float] = history["losses"]  # of the steps since the last entry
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

    def history(self) -> dict[str, Any]:
        """What a checkpoint keeps, so that a resumed run's records read as one."""
        self._curves.flush()
        summary = {key: self._summary[key] for key in ("steps", "train", "validation")}
        return {"summary": summary, "losses": self._losses, "seconds": self._seconds}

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
