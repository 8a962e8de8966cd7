"""The peers' autotuning, cut from minutes to seconds: fewer candidates, compiled side by side, timed briefly."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import triton
from triton.runtime.autotuner import Autotuner

from .timing import event_times

_stock_prune = Autotuner.prune_configs


def _likeliest(configs: list[triton.Config], count: int) -> list[triton.Config]:
    """Every tile on 4 warps before any on 8 or 2, at the pipeline depth nearest to 3, then the other depths."""
    return sorted(configs, key=lambda c: (abs(c.num_stages - 3), abs(c.num_warps - 5.5)))[:count]


def _bench(call: Callable[[], object], quantiles: object) -> list[float]:
    return sorted(event_times(call, 3))


@contextmanager
def brief_tuning(candidates: int) -> Iterator[dict[str, str]]:
    """Tune afresh among at most this many candidates a kernel. On exit the dictionary holds the choices."""
    tuned: dict[Autotuner, int] = {}

    def prune(tuner: Autotuner, arguments: dict[str, Any]) -> list[triton.Config]:
        configs = _likeliest(_stock_prune(tuner, arguments), candidates)
        with ThreadPoolExecutor(len(configs)) as threads, triton.AsyncCompileMode(threads, ignore_errors=True):
            for config in configs:
                tuner.fn.run(*tuner.nargs.values(), **(arguments | config.all_kwargs() | {"warmup": True}))
        tuned[tuner] = len(configs)
        return configs

    choices: dict[str, str] = {}
    with (
        patch.object(Autotuner, "prune_configs", prune),
        patch.object(Autotuner, "do_bench", staticmethod(_bench)),
        patch.object(Autotuner, "check_disk_cache", lambda tuner, key, configs, tune: tune()),
    ):
        try:
            yield choices
        finally:
            # A choice made during the warm-up, on a busy GPU, or for another size must not be kept.
            for tuner, count in tuned.items():
                chosen = "; ".join(dict.fromkeys(map(str, tuner.cache.values())))
                choices[tuner.base_fn.__name__] = f"best of {count} of {len(tuner.configs)}: {chosen}"
                tuner.cache.clear()
