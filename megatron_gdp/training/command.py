"""The command line: parse the flags, train, and report a user's mistake in one line."""

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import tyro

from ..flags import one_line_errors
from .arguments import Arguments
from .config_file import read_settings

PROGRAM = "megatron_gdp.training"


def parse(argv: Sequence[str] | None) -> Arguments:
    given = list(sys.argv[1:] if argv is None else argv)
    early = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    early.add_argument("--config", type=Path, nargs="?")
    config = early.parse_known_args(given)[0].config
    settings = list(read_settings(config)) if config else []
    words = [word for setting in settings for word in setting.words] + given
    try:
        with one_line_errors(Arguments, words):
            return tyro.cli(Arguments, args=words, prog=f"torchrun -m {PROGRAM}")
    except ValueError as error:
        # A complaint names the flag at fault first.
        named, typed = re.search(r"--[^\s:,;/]+", str(error)), {word.partition("=")[0] for word in given}
        places = [one.place for one in settings if named and one.flag == named[0] and one.flag not in typed]
        raise ValueError(": ".join([*places, str(error)])) from None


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
