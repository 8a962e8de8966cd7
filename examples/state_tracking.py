"""State tracking, after DeltaProduct (Siems et al. 2025): name every prefix product of random permutations of three.

A 3-cycle is two reflections, so one layer should need two Householder steps a token, and a beta that reaches 2.
"""

import itertools
import json
import time
from pathlib import Path
from typing import Literal

import torch
import torch.nn.functional as F
import tyro
from torch import Tensor, nn

from megatron_gdp.ops import gated_delta_product, gated_rms_norm, rms_norm, swiglu

Setting = Literal["m2-beta2", "m1-beta2", "m2-beta1"]
SETTINGS = {"m2-beta2": (2, 2), "m1-beta2": (1, 2), "m2-beta1": (2, 1)}  # Householder steps, and the largest beta
GROUP = list(itertools.permutations(range(3)))
START, HIDDEN, HEADS, WIDTH = len(GROUP), 128, 8, 32


def sequences(count: int, length: int) -> tuple[Tensor, Tensor]:
    """A start token and `length` permutations, and the product of each prefix of those."""
    table = torch.tensor([[GROUP.index(tuple(then[i] for i in first)) for then in GROUP] for first in GROUP])
    tokens = torch.randint(len(GROUP), (count, length))
    products = itertools.accumulate(tokens.T, lambda so_far, token: table[so_far, token])
    return F.pad(tokens, (1, 0), value=START), torch.stack(list(products), 1)


class Tracker(nn.Module):
    """One layer: a mixer without convolution or decay, and an MLP."""

    def __init__(self, steps: int, max_beta: int) -> None:
        super().__init__()
        self.steps, self.max_beta, inner = steps, max_beta, HEADS * WIDTH

        def weight(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.randn(shape) * 0.02)

        # Eight rows and eight logits, two more than there are permutations, keep the GEMMs aligned.
        self.embedding, self.head = weight(8, HIDDEN), weight(8, HIDDEN)
        self.project = nn.ParameterList(weight(HIDDEN, n * inner) for n in (1, 1, steps, steps))
        self.beta, self.out = weight(HIDDEN, steps * HEADS), weight(HIDDEN, inner)
        self.up, self.down = weight(4 * HIDDEN, HIDDEN), weight(HIDDEN, 2 * HIDDEN)
        self.norms = nn.ParameterList(torch.ones(size) for size in (HIDDEN, WIDTH, HIDDEN, HIDDEN))

    def forward(self, tokens: Tensor) -> Tensor:
        # In a first layer the mixer's inputs depend on the token alone, so they are made for the vocabulary.
        x = F.rms_norm(self.embedding, [HIDDEN], self.norms[0], 1e-6)
        gate, q, k, v = (x @ weight for weight in self.project)
        q, k = (F.normalize(F.silu(t).unflatten(1, (-1, WIDTH)), dim=-1).flatten(1) for t in (q, k))
        tables = (self.embedding, gate, q, k, F.silu(v), x @ self.beta)
        with torch.autocast(tokens.device.type, torch.bfloat16):
            picks = F.one_hot(tokens, 8).bfloat16()
            x, gate, q, k, v, b = (picks @ table for table in tables)
            q, k, v = (t.view(len(tokens), -1, HEADS, WIDTH) for t in (q, k, v))
            beta = self.max_beta * b.float().view(len(tokens), -1, HEADS).sigmoid()
            o = gated_delta_product(q, k, v, None, beta, self.steps, max_beta=self.max_beta)[0].flatten(2)
            o = gated_rms_norm(o, gate, self.norms[1], group_size=WIDTH, eps=1e-6, norm_before_gate=True)
            x = x + F.linear(o, self.out)
            x = x + F.linear(swiglu(F.linear(rms_norm(x, self.norms[2], 1e-6), self.up)), self.down)
            return F.linear(rms_norm(x, self.norms[3], 1e-6), self.head)[:, 1:, : len(GROUP)].float()


def train(setting: Setting, steps: int, batch: int, count: int, length: int, longest: int, seed: int) -> dict:
    torch.manual_seed(seed)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokens, products, test_tokens, test_products = (
        x.to(device) for x in (*sequences(count, length), *sequences(batch, longest))
    )
    model = Tracker(*SETTINGS[setting]).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=1e-6, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    epochs = (torch.randperm(count, device=device).split(batch)[: count // batch] for _ in itertools.count())
    losses, start = {}, time.perf_counter()
    for step, chosen in enumerate(itertools.islice(itertools.chain.from_iterable(epochs), steps), 1):
        loss = -model(tokens[chosen]).log_softmax(-1).gather(-1, products[chosen, :, None]).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step in (1, steps) or step % 50 == 0:
            losses[step] = loss.item()
            print(f"{setting}  step {step:5}  loss {losses[step]:.4f}  {time.perf_counter() - start:.0f} s", flush=True)
    with torch.no_grad():
        guesses = torch.cat([model(part).argmax(-1) for part in test_tokens.split(256)])
    right = (guesses == test_products).float().mean(0)
    print(f"{setting}  accuracy {right[length - 1]:.3f} at position {length} and {right[-1]:.3f} at {longest}")
    return {"length": length, "loss": losses, "accuracy": dict(enumerate(right.tolist(), 1))}


def main(
    settings: tuple[Setting, ...] = ("m2-beta2", "m1-beta2", "m2-beta1"),
    steps: int = 5000,
    batch: int = 2048,
    count: int = 100_000,
    length: int = 128,
    longest: int = 512,
    seed: int = 0,
    out: Path = Path("runs/state_tracking"),
) -> None:
    """Train each setting, and test it on longer sequences. The default sizes want a GPU.

    Args:
        settings: Householder steps a token, and the bound on beta.
        steps: Optimizer steps.
        batch: Sequences in a step, and in the test.
        count: Training sequences.
        length: Permutations in each.
        longest: Permutations in a test sequence.
        seed: Of the data and the weights.
        out: Where each setting's losses and accuracies go, for tools/plot_state_tracking.py.
    """
    if not (0 < batch <= count and 0 < length <= longest and steps > 0):
        raise SystemExit("error: expected 0 < --batch <= --count, 0 < --length <= --longest and --steps above 0")
    out.mkdir(parents=True, exist_ok=True)
    for setting in settings:
        (out / f"{setting}.json").write_text(json.dumps(train(setting, steps, batch, count, length, longest, seed)))


if __name__ == "__main__":
    tyro.cli(main)
