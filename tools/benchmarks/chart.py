"""The README's chart of speed-ups."""

from collections.abc import Mapping
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from .results import ratio

WIN, LOSS = "#2b6cb0", "#dd6b20"


def draw(speedups: Mapping[str, float], title: str, path: Path) -> None:
    """Bars start at 1 on a logarithmic axis, so that a loss is as long as the same win."""
    figure = Figure(figsize=(8, 0.9 + 0.26 * len(speedups)), layout="constrained")
    axes, values = figure.subplots(), list(speedups.values())
    colors = [WIN if value >= 1 else LOSS for value in values]
    bars = axes.barh(list(speedups), [value - 1 for value in values], left=1, color=colors)
    axes.bar_label(bars, [ratio(value) for value in values], padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(min(*values, 1) / 1.25, max(*values, 1) * 1.25), ylim=(len(values) - 0.4, -0.6))
    axes.xaxis.set_visible(False)
    axes.spines[:].set_visible(False)
    axes.tick_params(left=False)
    figure.suptitle(title)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):  # text stays text, and ids repeat
        figure.savefig(path, metadata={"Date": None})
