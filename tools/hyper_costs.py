"""Print the times of the hyper-connections' kernels inside CUDA graphs, and the memory that residual reuse saves."""

import torch
import torch.nn.functional as F
import tyro
from benchmarks.timing import measure
from torch import Tensor

from megatron_gdp.ops.hyper import InputNorm, Mixing, expand_streams, hyper_connect, hyper_head, twins

STREAMS, ITERATIONS, EPS = 4, 20, 1e-6
FEW_ROWS = (1, 32)
LAYERS = 48  # in a graph of few rows. Each has its own weights, so that at width 4,096 they do not stay in L2


def random_rows(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def random_mixing(width: int, logits: int = STREAMS * (STREAMS + 2), scales: int = 3) -> Mixing:
    weight = torch.randn(logits, STREAMS * width, device="cuda") * (STREAMS * width) ** -0.5
    return Mixing(weight, torch.randn(logits, device="cuda"), tuple(weight.new_ones(1) for _ in range(scales)))


def plain_head(streams: Tensor, mixing: Mixing) -> Tensor:
    """The formula as one would write it in PyTorch."""
    values = streams.float()
    x = values.flatten(1)
    logits = F.linear(x, mixing.weight) * torch.rsqrt(x.square().mean(1, keepdim=True) + mixing.eps)
    gates = torch.sigmoid(logits * mixing.scales[0] + mixing.bias) + EPS
    return (gates[..., None] * values).sum(1).to(streams.dtype)


def time_head(rows: int, width: int) -> str:
    streams, mixing = random_rows(rows, STREAMS, width), random_mixing(width, STREAMS, 1)
    torch.testing.assert_close(hyper_head(streams, mixing), plain_head(streams, mixing))
    fused, plain = (
        measure(lambda head=head: [head(streams, mixing) for _ in range(LAYERS)][-1], LAYERS)["us"]
        for head in (hyper_head, plain_head)
    )
    return f"hc_head, {rows} rows: fused {fused:.1f} us, plain PyTorch {plain:.1f} us, saves {plain - fused:.1f} us"


def time_layer(rows: int, width: int) -> str:
    calls = LAYERS if rows in FEW_ROWS else 2
    streams, norm = random_rows(rows, STREAMS, width), InputNorm(random_rows(width), EPS)
    mixings = [random_mixing(width) for _ in range(calls)]
    update, mix, _, _ = twins.pre(streams, mixings[0], norm, ITERATIONS, False)

    def run_pre() -> Tensor:
        return [twins.pre(streams, mixing, norm, ITERATIONS, False)[0] for mixing in mixings][-1]

    def run_post() -> Tensor:
        for _ in range(calls):
            twins.post(streams, update, mix, streams)
        return streams

    pre, post = (measure(run, calls)["us"] for run in (run_pre, run_post))
    moved = (2 * streams.nbytes + update.nbytes) / 1e6  # pre reads the streams twice; post reads and writes them
    pre_text, post_text = (f"{time:.1f} us ({moved / time:.2f} TB/s)" for time in (pre, post))
    return f"layer, {rows} rows: pre with its norm {pre_text}, post {post_text}"


def weigh_reuse(rows: int, width: int) -> str:
    """The peak of three layers that allocate only their output. A layer's own activations would come on top."""
    embedded, mixing, norm = random_rows(rows, width), random_mixing(width), InputNorm(random_rows(width), EPS)

    def run(overwrite: bool) -> tuple[Tensor, float]:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        streams = expand_streams(embedded, STREAMS)
        for _ in range(3):
            streams = hyper_connect(streams, torch.tanh, mixing, norm, overwrite=overwrite)
        return streams, (torch.cuda.max_memory_allocated() - before) / 2**20

    (copied, without), (reused, with_reuse) = run(False), run(True)
    assert torch.equal(copied.view(torch.int16), reused.view(torch.int16)), "reuse changed the output"
    saved = without - with_reuse
    return f"peak, {rows} rows: {without:.0f} MiB, with reuse {with_reuse:.0f} MiB, saves {saved:.0f} MiB; same bits"


def main(width: int = 4096, many_rows: int = 8192) -> None:
    if not torch.cuda.is_available():
        raise SystemExit("this measurement needs a CUDA device")
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, {STREAMS} streams of width {width}, bf16", flush=True)
    # Graphs cannot be captured on the default stream.
    with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream()):
        print(weigh_reuse(many_rows, width), flush=True)
        for rows in FEW_ROWS:
            print(time_head(rows, width), flush=True)
        for rows in (*FEW_ROWS, many_rows):
            print(time_layer(rows, width), flush=True)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
