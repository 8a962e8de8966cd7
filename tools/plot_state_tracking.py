"""Draw what examples/state_tracking.py saved."""

import json
import sys
from pathlib import Path

import tyro
from matplotlib import rc_context
from matplotlib.figure import Figure


def main(results: Path = Path("runs/state_tracking"), out: Path | None = None) -> None:
    """Plot each setting's training loss, and its accuracy at each position of longer sequences.

    Args:
        results: The example's --out folder.
        out: An SVG or PNG file. Default: state_tracking.svg in that folder.
    """
    runs = {file.stem: json.loads(file.read_text()) for file in sorted(results.glob("m?-beta?.json"), reverse=True)}
    if not runs:
        sys.exit(f"error: {results} holds no results; run examples/state_tracking.py first")
    figure = Figure((9, 3.2), layout="constrained")
    loss, accuracy = figure.subplots(1, 2)
    for name, run in runs.items():
        for axes, points in ((loss, run["loss"]), (accuracy, run["accuracy"])):
            axes.plot(list(map(int, points)), list(points.values()), label=f"M = {name[1]}, β in (0, {name[-1]})")
    accuracy.axvline(run["length"], color="gray", linestyle="--", linewidth=1, label="Training length")
    accuracy.axhline(1 / 6, color="gray", linestyle=":", linewidth=1, label="Chance")
    loss.set(xlabel="Step", ylabel="Training loss, nats", ylim=(-0.05, 2))
    accuracy.set(xlabel="Position in a new sequence", ylabel="Accuracy", ylim=(0, 1.03))
    figure.legend(*accuracy.get_legend_handles_labels(), loc="outside upper center", ncols=5, frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(out or results / "state_tracking.svg", metadata={"Date": None})


if __name__ == "__main__":
    tyro.cli(main)
