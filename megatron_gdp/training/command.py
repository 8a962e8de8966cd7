"""The command line: parse the flags, train, and report a user's mistake in one line."""

import contextlib
import io
import re
import sys
from collections.abc import Sequence

import tyro

from .arguments import Arguments

PROGRAM = "megatron_gdp.training"


def parse(argv: Sequence[str] | None) -> Arguments:
    panel = io.StringIO()
    try:
        with contextlib.redirect_stderr(panel):
            return tyro.cli(Arguments, args=argv, prog=f"torchrun -m {PROGRAM}")
    except SystemExit as stop:
        if not stop.code:
            raise
        # tyro draws its complaint in a box, between a title and a pointer to --help.
        body = panel.getvalue().partition("\n")[2].partition("For full helptext")[0]
        raise ValueError(re.sub(r"(\x1b\[[\d;]*m|[\u2500-\u257f\s])+", " ", body).strip() + " (see --help)") from None


def main(argv: Sequence[str] | None = None) -> int:
    try:
        arguments = parse(argv)
        from .run import train  # importing Megatron takes seconds

        return train(arguments)
    except (ValueError, OSError, FloatingPointError) as error:
        print(f"{PROGRAM}: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
