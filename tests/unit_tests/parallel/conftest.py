import contextlib

import pytest

from tests.unit_tests.parallel.workers import Workers
from tests.unit_tests.training.conftest import new_run, text  # noqa: F401


@pytest.fixture(scope="session")
def on_ranks():
    with contextlib.closing(Workers()) as workers:
        yield workers
