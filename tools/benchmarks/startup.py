"""From starting Python to a first decoded token, with an empty compile cache and with a full one."""

import functools
import importlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from .inputs import prompts
from .sizes import Engine, Load
from .timing import Subject
from .trial import hide_transformer_engine
from .tuning import brief_tuning


@functools.cache
def _seconds(engine_module: str) -> dict[str, float]:
    """Taken once, in the warm-up: it is the host's work, and takes longer than all the rounds together."""
    seconds, tools = {}, Path(__file__).parents[1]
    package = Path(importlib.import_module("megatron_gdp").__path__[0]).parent
    with tempfile.TemporaryDirectory() as cache:
        paths = os.pathsep.join([str(package), str(tools), *sys.path])
        settings = {"TRITON_CACHE_DIR": cache, "TORCHINDUCTOR_CACHE_DIR": cache, "PYTHONPATH": paths}
        for state in ("cold", "warm"):
            start, command = time.time(), [sys.executable, "-P", "-m", __name__, engine_module]
            done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
            if done.returncode:
                raise RuntimeError(done.stderr[-2000:])
            seconds[state] = float(done.stdout.split()[-1]) - start
    return seconds


def first_token(engine_module: str, state: str) -> Subject:
    seconds = _seconds(engine_module)[state]
    return Subject(lambda index: 1e6 * seconds, {"graph": False})


if __name__ == "__main__":
    hide_transformer_engine()
    with brief_tuning(1):
        importlib.import_module(f".{sys.argv[1]}", __package__).serve(Engine(4), Load(1), prompts(1, 64), 2)
    print(time.time())
