"""The command line: parse the flags, train, and report a user's mistake in one line."""

import sys
from collections.abc import Sequence

import tyro

from ..flags import one_line_errors
from .arguments import Arguments

PROGRAM = "megatron_gdp.training"


def parse(argv: Sequence[str] | None) -> Arguments:
    with one_line_errors():
        return tyro.cli(Arguments, args=argv, prog=f"torchrun -m {PROGRAM}")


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
