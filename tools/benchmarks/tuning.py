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

# Tile sizes, warps and stages that won at some core size on an H200 with --candidates 12, the most frequent first.
WINNERS = {
    "l2norm_fwd_kernel": [(8, 2, 3), (64, 4, 3), (8, 4, 3), (16, 2, 3)],
    "l2norm_bwd_kernel": [(16, 8, 3), (32, 8, 3)],
    "gdn_gate_fwd_kernel": [(128, 1, 3), (64, 2, 3)],
    "gdn_gate_bwd_kernel": [(1, 3), (2, 3)],
    "chunk_local_cumsum_scalar_kernel": [(1, 3), (2, 3), (8, 3)],
    "chunk_scaled_dot_kkt_fwd_kernel": [(64, 2, 3), (128, 2, 3)],
    "merge_16x16_to_64x64_inverse_kernel": [(1, 3), (1, 4), (1, 2), ("ieee", 2, 3), ("ieee", 2, 4)],
    "chunk_gated_delta_product_fwd_kernel_h_blockdim64": [(64, 4, 3), (32, 4, 4), (64, 4, 4), (32, 4, 3)],
    "chunk_gated_delta_product_fwd_kernel_o": [(128, 64, 2, 3)],
    "chunk_fwd_kernel_o": [(128, 64, 4, 3)],
    "chunk_gated_delta_rule_fwd_kernel_h_blockdim64": [(64, 8, 3), (16, 4, 3), (64, 4, 3)],
    "chunk_bwd_kernel_dv_local": [(4, 3), (4, 4), (4, 2), (2, 2)],
    "chunk_gated_delta_rule_bwd_kernel_dhu_blockdim64": [(32, 4, 2), (32, 4, 3)],
    "chunk_gated_delta_rule_bwd_kernel_wy_dqkg": [(64, 64, 4, 2), (64, 64, 4, 3)],
}


def likeliest(kernel: str, configs: list[triton.Config], count: int) -> list[triton.Config]:
    """Known winners, then every tile on 4 warps before any on 8 or 2, at the pipeline depth nearest to 3."""
    winners = WINNERS.get(kernel, [])

    def rank(config: triton.Config) -> tuple[float, ...]:
        settings = (*config.kwargs.values(), config.num_warps, config.num_stages)
        return [*winners, settings].index(settings), abs(config.num_stages - 3), abs(config.num_warps - 5.5)

    return sorted(configs, key=rank)[:count]


def _bench(call: Callable[[], object], quantiles: object) -> list[float]:
    return sorted(event_times(call, 3))


@contextmanager
def brief_tuning(candidates: int) -> Iterator[dict[str, str]]:
    """Tune afresh among at most this many candidates a kernel. On exit the dictionary holds the choices."""
    tuned: dict[Autotuner, int] = {}

    def prune(tuner: Autotuner, arguments: dict[str, Any]) -> list[triton.Config]:
        configs = likeliest(tuner.base_fn.__name__, _stock_prune(tuner, arguments), candidates)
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
