"""Another commit of this package as the only rival."""

import io
import subprocess
import tarfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from .entry import OURS, Trial
from .results import ROOT

PACKAGE = "megatron_gdp"


def check_out(baseline: str, scratch: Path) -> Path:
    """The package's folder in another checkout, or a commit's, written to `scratch`."""
    if Path(baseline, PACKAGE).is_dir():
        return Path(baseline, PACKAGE).resolve()
    archive = subprocess.run(["git", "-C", ROOT, "archive", "--end-of-options", baseline, PACKAGE], capture_output=True)
    if archive.returncode:
        raise ValueError(f"--baseline is {baseline!r}; expected a commit, or a folder that holds {PACKAGE}/")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(scratch, filter="data")
    return scratch / PACKAGE


def against(trials: Sequence[Trial], package: Path, same_bits: bool) -> list[Trial]:
    pairs = []
    for trial in (trial for trial in trials if trial.contender == OURS):
        rival = replace(trial, contender="baseline", process=f"{trial.process}, baseline", package=str(package))
        pairs += [trial, replace(rival, tolerance=0.0) if same_bits else rival]
    return pairs
