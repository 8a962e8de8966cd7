"""Print what the top-1 shortcut saves in a draft step, and the memory that each drafter holds after a pass."""

import dataclasses

import torch
import tyro
from benchmarks.inputs import DEVICE, VOCAB, random
from benchmarks.timing import measure

from megatron_gdp.layers import PassContext
from megatron_gdp.models import build_model, preset
from megatron_gdp.ops import Batch
from megatron_gdp.ops.logprobs import rank_logits
from megatron_gdp.ops.sampling import pick

CALLS = 50  # in a graph


def time_picks(rows: int) -> str:
    logits, targets = random(rows, VOCAB), torch.zeros(rows, dtype=torch.int64, device=DEVICE)
    ways = {
        "argmax": lambda: pick(logits, None),
        "a tree's softmax and top-1": lambda: rank_logits(logits, targets, 1).top_tokens[:, 0],
        "torch's softmax and topk": lambda: logits.softmax(1, dtype=torch.float32).topk(1).indices,
    }
    times = {name: measure(lambda way=way: [way() for _ in range(CALLS)][-1], CALLS) for name, way in ways.items()}
    assert times["argmax"]["sample"] == times["a tree's softmax and top-1"]["sample"]
    return f"{rows} rows of {VOCAB} logits: " + ", ".join(f"{name} {time['us']:.1f} us" for name, time in times.items())


def weigh_features(rows: int, width: int) -> None:
    config = dataclasses.replace(preset("tiny-mhc"), hybrid_layer_pattern="-", hidden_size=width)
    model = build_model(config.with_drafter("mtp").with_drafter("dspark"))
    tokens, context = torch.randint(256, (rows,), device=DEVICE), PassContext(Batch.uniform(1, rows, DEVICE))
    for drafter in (None, "mtp", "dspark"):
        before = torch.cuda.memory_allocated()
        features = model.features(tokens, context, drafter)
        held = (torch.cuda.memory_allocated() - before) / 2**20
        parts = ", ".join(f"{name} {x.nbytes / 2**20:g}" for name, x in features._asdict().items() if x is not None)
        print(f"{rows} rows of width {width} with mHC, drafter {drafter}: {held:g} MiB ({parts})", flush=True)
        del features


def main(width: int = 4096, many_rows: int = 8192) -> None:
    if not torch.cuda.is_available():
        raise SystemExit("this measurement needs a CUDA device")
    torch.manual_seed(0)
    print(torch.cuda.get_device_name(), flush=True)
    # Graphs cannot be captured on the default stream.
    with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream()):
        for rows in (1, 32, 256):
            print(time_picks(rows), flush=True)
        weigh_features(many_rows, width)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
