"""Time Transformer Engine's Linear on our GEMM, natively, and on Megatron's batch-invariant back ends."""

import contextlib
import functools
import json
import logging
from pathlib import Path

import torch
import transformer_engine.pytorch as te
import tyro
from benchmarks.inputs import copies, random
from benchmarks.timing import ROUNDS, Measurement, replayed, summarize
from megatron.core.transformer.custom_layers.batch_invariant_kernels import set_batch_invariant_mode
from performance_page import table
from transformer_engine.pytorch.cpp_extensions import gemm

from megatron_gdp.transformer_engine import batch_invariant_gemms

CONTENDERS = {
    "ours": batch_invariant_gemms,
    "native TE": contextlib.nullcontext,
    "Megatron triton": functools.partial(set_batch_invariant_mode, True, "triton"),
    "Megatron te_native": functools.partial(set_batch_invariant_mode, True, "te_native"),
}


@torch.no_grad()
def contest(layers: list[te.Linear], x: torch.Tensor) -> dict[str, Measurement]:
    """The contenders take turns, since large products heat the GPU and slow whoever comes later."""

    def run() -> torch.Tensor:
        for layer in layers:
            y = layer(x)
        return y[:1]

    subjects, workspaces = {}, []
    for name, context in CONTENDERS.items():
        with context():
            subjects[name] = replayed(run, len(layers))
            workspaces.append(gemm.get_cublas_workspace(x.device.index, False, False))  # Megatron would free it
    rounds = [{name: subject.round(index) for name, subject in subjects.items()} for index in range(ROUNDS)]
    return {name: summarize([times[name] for times in rounds]) | subjects[name].facts for name in subjects}


def disagreement(result: Measurement, native: Measurement) -> float:
    got, expected = (torch.tensor(each["sample"]) for each in (result, native))
    return float((got - expected).norm() / expected.norm())


def main(
    shapes: tuple[tuple[int, int], ...] = ((12416, 2048), (2048, 8192)),
    rows: tuple[int, ...] = (1, 32, 128, 8192),
    out: Path | None = None,
) -> None:
    """Microseconds for a forward in a CUDA graph, in bf16, with weights that have left the cache.

    Args:
        shapes: Output and input features of each layer.
        rows: Batch sizes.
        out: A JSON file for the measurements.
    """
    # Megatron warns of cuBLAS handles that predate its mode. Transformer Engine passes the workspace at each call.
    logging.getLogger(set_batch_invariant_mode.__module__).setLevel(logging.ERROR)
    results, lines = {}, []
    with torch.cuda.stream(torch.cuda.Stream()):  # the default stream cannot be captured
        for n, k in shapes:
            count = max(2, copies(2 * n * k))
            layers = [te.Linear(k, n, bias=False, params_dtype=torch.bfloat16) for _ in range(count)]
            for size in rows:
                x, case = random(size, k), f"{size}×{n}×{k}"
                results[case] = found = contest(layers, x)
                if wrong := [name for name, result in found.items() if disagreement(result, found["native TE"]) > 0.01]:
                    raise RuntimeError(f"at {case}, {wrong} disagree with native TE")
                ours, *peers = (result["us"] for result in found.values())
                lines.append([case, f"{ours:.1f}", *(f"{us:.1f} ({us / ours:.2f}×)" for us in peers)])
    print(f"{torch.cuda.get_device_name()}: µs, and in brackets the time over ours")
    print(table(["Rows × N × K", *CONTENDERS], lines))
    if out:
        out.write_text(json.dumps(results))


if __name__ == "__main__":
    tyro.cli(main)
