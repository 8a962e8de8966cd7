"""Make docs/performance.md from the JSON that tools/benchmark.py wrote."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tyro
from benchmarks.cases import OURS
from benchmarks.results import ROOT, ratio

METHOD = """\
## Method

`python tools/benchmark.py` measures, and `python tools/performance_page.py` writes this page. The shapes are those of
the `800m` preset, in bf16 with fp32 states. Every contender is timed in the same run on random data, with decays drawn
as a new layer draws them, on inputs that are rotated or too large for the L2 cache. A time is the median of CUDA graph
replays, except where it is marked "no graph". The JSON beside this page also holds the spread, the source hashes
and, for prefill, training, GEMMs and attention, how far the end of each peer's output lies from ours.

| case | work |
|---|---|
| `decode-*`, `verify-*` | One layer's mixer core, which is everything between the two projections: convolution, \
norms, gates, recurrence and any rollback. Sizes are requests x tokens. Requests are spread evenly over the positions \
within a chunk, and a verify step follows one that accepted 3 of its 4 tokens. |
| `prefill` | The mixer core forward, leaving each sequence's final state. Sizes are sequences x tokens. |
| `train-core` | The mixer core forward and backward. Memory is the peak beyond the inputs. |
| `train-op`, `train-op-grouped` | `gated_delta_product` alone, forward and backward, with a key head for each value \
head or for each four. The peer's keys are expanded outside the timed region. |
| `gemm-*` | The model's GEMMs. Sizes are rows x output features x input features. |
| `attention`, `attention-train` | One layer's causal attention, as sequences x keys. Ours writes the new keys and \
values to shuffled pages and reads them there; the peer's are contiguous and already in place. Training is the forward \
and backward. |
| `engine-*` | Wall time of a greedy decode step of the whole model, less its four attention layers. |

A peer's name stands for a whole chain around its recurrence kernel.

- Every chain ends in flash-linear-attention's gated norm. Decode and verify chains begin with Megatron-Core's
  convolution and one of its two preparation kernels; "interleaved" is the one that Megatron-Core's own decode uses.
- FlashInfer rolls back by choosing a slot, at no cost. Its prefill and flash-linear-attention's chains begin with the
  latter's Gluon convolution, L2 norm and gates. flash-linear-attention's step has no slots and cannot verify drafts.
- Each autotuned kernel of a peer chooses among at most {candidates} of its launch settings, afresh for every size,
  and not among all of them. The JSON records every choice.
- flash-linear-attention refuses its backward on Hopper below Triton 3.7.1, where some sizes get wrong gradients. That
  check is turned off, and only the time is used.
- Megatron-Core's engine runs with CUDA graphs and asynchronous scheduling, with its local layers instead of Transformer
  Engine's, flash-linear-attention's gated norm instead of mamba-ssm's, and one attention layer declared but never run.
"""


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join("| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows])


def cell(result: dict[str, Any] | None, memory: bool) -> str:
    if result is None:
        return ""
    if "error" in result:
        return "not run" if result["error"] == "not run" else "failed"
    notes = [f"{result['peak_mib']:,.0f} MiB"] if memory else []
    return ", ".join([f"{result['us']:,.1f}", *notes, *([] if result["graph"] else ["no graph"])])


def details(case: dict[str, Any]) -> str:
    contenders, memory = [OURS, *case["speedups"]], "train" in case["case"]
    rows = [
        [size["size"], *(cell(size["results"].get(name), memory) for name in contenders), ratio(size["speedup"])]
        for size in case["sizes"]
    ]
    against_each = ["speed-up against each", "", *map(ratio, case["speedups"].values()), ratio(case["speedup"])]
    return f"### {case['case']}\n\n" + table(["size", *contenders, "speed-up"], [*rows, against_each])


def page(document: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in document["versions"].items() if version)
    overview = [[f"`{case['case']}`", case["peer"] or "", ratio(case["speedup"])] for case in document["cases"]]
    return "\n\n".join(
        [
            "# Performance",
            f"Measured on one {document['gpu']} with {versions}.",
            "A speed-up is the fastest peer's time over ours, as a geometric mean where a case has several sizes. "
            "Below 1 the peer wins.",
            table(["case", "fastest peer", "speed-up"], overview),
            "## Times in microseconds",
            *map(details, document["cases"]),
            METHOD.format(candidates=document["autotune_candidates"]),
        ]
    )


def main(results: Path = ROOT / "docs/performance.json", out: Path = ROOT / "docs/performance.md") -> None:
    """Make the performance page from the benchmark's results."""
    if not results.is_file():
        raise SystemExit(f"error: --results {results} does not exist; tools/benchmark.py writes it")
    out.write_text(page(json.loads(results.read_text())), encoding="utf-8")


if __name__ == "__main__":
    tyro.cli(main)
