"""Make docs/performance.md, its chart and the README's speed table from the JSON that tools/benchmark.py wrote."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tyro
from benchmarks.entry import OURS
from benchmarks.results import ROOT, ratio, source_hashes

type Json = dict[str, Any]

START, END = "<!-- speed -->", "<!-- /speed -->"
GROUPS = {"core": "Core cases", "stages": "The stages of a decode step", "wide": "Other inputs"}
HEADLINES = {
    "GDP decode": {"1 request": "decode-b1", "32 requests": "decode-b32", "256 requests": "decode-b256"},
    "GDP verify of 4 tokens": {"1 request": "verify-b1", "32 requests": "verify-b32", "256 requests": "verify-b256"},
    "GDP": {"prefill": "prefill", "forward and backward": "train-core"},
    "GEMMs": {"up to 128 rows": "gemm-small", "8,192 rows": "gemm-large"},
    "Attention": {"inference": "attention", "training": "attention-train"},
    "Engine step, no attention": {"1 request": "engine-b1", "32 requests": "engine-b32"},
    "Engine step, no attention, 3 drafts": {"1 request": "engine-mtp-b1", "32 requests": "engine-mtp-b32"},
    "Training step": {"16k tokens": "train-step"},
}
LIBRARIES = {"megatron-core": "Megatron-Core", "flashinfer": "FlashInfer", "cublas": "cuBLAS", "sdpa": "SDPA"}


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join("| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows])


def is_loss(speedup: float | None) -> bool:
    return speedup is not None and round(speedup, 2) < 1


def marked(speedup: float | None) -> str:
    return f"**{ratio(speedup)}**" if is_loss(speedup) else ratio(speedup)


def libraries(cases: Iterable[Json]) -> str:
    fastest = (size["peer"].split()[0] for case in cases for size in case["sizes"] if size["peer"])
    return ", ".join(LIBRARIES.get(name, name) for name in dict.fromkeys(fastest))


def duration(result: Json, case: str) -> str:
    if "error" in result:
        return "not run" if result["error"].startswith("not ") else "failed"
    us, rounds = result["us"], result["rounds_us"]
    time = f"{us:.1f} µs" if us < 1e3 else f"{us / 1e3:.2f} ms" if us < 1e6 else f"{us / 1e6:.1f} s"
    spread = f" ±{(max(rounds) - min(rounds)) / 2 / result['median_us']:.0%}" if len(rounds) > 1 else ""
    if case.startswith("verify"):
        return f"{time}{spread}, {result['state_mib']:.1f} MiB"
    return time + spread + (f", {result['peak_mib'] / 1024:.2f} GiB" if "train" in case else "")


def row(case: Json, size: Json) -> list[str]:
    results, floor = size["results"], size.get("floor")
    peer = min(size["speedups"], key=lambda name: results[name].get("us", 0))  # one that failed comes first
    share = f"{floor['share']:.0%} of {floor['bound']}" if floor else ""
    times = [duration(results[OURS], case["case"]), peer, duration(results[peer], case["case"])]
    return [f"`{case['case']}`", size["size"], *times, marked(size["speedup"]), share]


def losses(cases: list[Json]) -> str:
    lines = []
    for case in cases:
        lost = sorted((size["speedup"], size["size"]) for size in case["sizes"] if is_loss(size["speedup"]))
        if lost:
            lines.append(f"- `{case['case']}`: " + "; ".join(f"{size} ({ratio(value)})" for value, size in lost))
    return "\n".join(lines) or "At no size that was measured."


def agreement(cases: list[Json]) -> str:
    results = [(case, result) for case in cases for size in case["sizes"] for result in size["results"].values()]

    def found(key: str, whole_step: bool = False) -> list[float]:
        return [each[key] for case, each in results if key in each and (case["case"] == "train-step") == whole_step]

    lines = []
    if distances := found("relative_difference"):
        lines.append(f"The peers' kernels gave outputs within {max(distances):.1%} of ours.")
    if distances := found("relative_difference", whole_step=True):
        lines.append(f"The training step's gradient was within {max(distances):.1%}.")
    if shares := found("token_agreement"):
        lines.append(f"The engines agreed on {min(shares):.0%} to {max(shares):.0%} of the tokens compared.")
    return " ".join(lines)


def staleness(document: Json) -> list[str]:
    """A paragraph, unless today's sources are the ones that were timed."""
    same = document["sources"] == source_hashes()
    return [] if same else ["**These figures are from older code.** The sources have changed since they were measured."]


def page(document: Json) -> str:
    cases = [case for group in GROUPS for case in document["cases"] if case["group"] == group]
    ceilings = document["ceilings"]
    versions = ", ".join(f"{name} {version}" for name, version in document["versions"].items() if version)
    parts = [
        "# Performance",
        *staleness(document),
        f"Measured on one {document['gpu']} with {versions}. A speed-up is the fastest peer's time over ours, as a "
        "geometric mean where a case has several sizes. **Bold** marks one below 1, where the peer wins.",
        table(
            ["Case", "Speed-up", "Against each peer"],
            (
                [f"`{case['case']}`", marked(case["speedup"])]
                + [", ".join(f"{peer} {ratio(value)}" for peer, value in case["speedups"].items())]
                for case in cases
            ),
        ),
        "## Where a peer wins",
        losses(cases),
    ]
    for group, title in GROUPS.items():
        if rows := [row(case, size) for case in cases if case["group"] == group for size in case["sizes"]]:
            parts += [f"## {title}", table(["Case", "Size", "Ours", "Fastest peer", "Its", "Speed-up", "Floor"], rows)]
    method = (ROOT / "tools/benchmarks/method.md").read_text(encoding="utf-8")
    figures = {"terabytes": ceilings.get("bytes_per_us", 0) / 1e6, "teraflops": ceilings.get("flops_per_us", 0) / 1e6}
    parts.append(method.format(candidates=document["autotune_candidates"], agreement=agreement(cases), **figures))
    return "\n\n".join(parts)


def headlines(document: Json) -> dict[str, dict[str, Json]]:
    """The cases of HEADLINES that the document has."""
    cases = {case["case"]: case for case in document["cases"]}
    found = {
        work: {size: cases[name] for size, name in sizes.items() if name in cases} for work, sizes in HEADLINES.items()
    }
    return {work: sizes for work, sizes in found.items() if sizes}


def readme(text: str, document: Json) -> str:
    before, start, rest = text.partition(START)
    _, end, after = rest.partition(END)
    if not (start and end):
        raise ValueError(f"README.md lacks the lines {START} and {END}, between which the table goes")
    rows = [
        [f"{work}: {' / '.join(sizes)}", libraries(sizes.values())]
        + [" / ".join(marked(case["speedup"]) for case in sizes.values())]
        for work, sizes in headlines(document).items()
    ]
    chart = "![The speed-ups of the table below, as bars](docs/performance.svg)"
    parts = "\n\n".join([*staleness(document), chart, table(["Work", "Fastest peer", "Speed-up"], rows)])
    return f"{before}{START}\n{parts}\n{END}{after}"


def main(results: Path = ROOT / "docs/performance.json", root: Path = ROOT) -> None:
    """Write docs/performance.md and docs/performance.svg, and refresh the table in README.md, all under --root."""
    from benchmarks.chart import draw  # other tools import this module for its tables, and need no matplotlib

    try:
        document = json.loads(results.read_text())
        if "ceilings" not in document:
            raise ValueError(f"--results {results} has no ceilings; expected what today's tools/benchmark.py writes")
        if document["baseline"] is not None:
            raise ValueError(f"--results {results} compares two commits; expected a run against the peers")
        texts = {"README.md": readme((root / "README.md").read_text(encoding="utf-8"), document)}
    except (OSError, ValueError) as error:
        raise SystemExit(f"error: {error}") from error
    bars = {f"{work}, {size}": case for work, sizes in headlines(document).items() for size, case in sizes.items()}
    speedups = {name: case["speedup"] for name, case in bars.items() if case["speedup"]}
    if not speedups:
        raise SystemExit(f"error: --results {results} has none of the README's cases; measure --cases core")
    for name, text in (texts | {"docs/performance.md": page(document)}).items():
        (root / name).write_text(text, encoding="utf-8")
    draw(speedups, f"Speed-up over the fastest peer on one {document['gpu']}", root / "docs/performance.svg")


if __name__ == "__main__":
    tyro.cli(main)
