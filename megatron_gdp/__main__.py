"""`python -m megatron_gdp` is the `megatron-gdp` command."""

import sys

from .cli import main

if __name__ == "__main__":
    sys.exit(main())
