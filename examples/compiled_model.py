"""The gated delta product in a plain PyTorch model, trained under torch.compile with no graph break."""

import sys

import torch
import torch.nn.functional as F
import tyro
from torch import Tensor, nn

from megatron_gdp.ops import gated_delta_product


class Mixer(nn.Module):
    def __init__(self, hidden: int, heads: int, steps: int) -> None:
        super().__init__()
        self.heads, self.steps = heads, steps
        self.sizes = [hidden, steps * hidden, steps * hidden, heads, steps * heads]
        self.project, self.out = nn.Linear(hidden, sum(self.sizes)), nn.Linear(hidden, hidden)

    def inputs(self, x: Tensor) -> list[Tensor]:
        """q, k, v, g and beta. A token has `steps` consecutive rows of k, v and beta."""
        q, k, v, a, b = self.project(x).split(self.sizes, -1)
        q, k, v = (t.reshape(len(x), -1, self.heads, x.shape[-1] // self.heads).bfloat16() for t in (q, k, v))
        return [q, k, v, F.logsigmoid(a + 3), b.reshape(len(x), -1, self.heads).sigmoid()]

    def recur(self, *inputs: Tensor) -> Tensor:
        return gated_delta_product(*inputs, self.steps, use_qk_l2norm_in_kernel=True)[0]

    def forward(self, x: Tensor) -> Tensor:
        return x + self.out(self.recur(*self.inputs(x)).flatten(2).to(x.dtype))


def main(steps: int = 200, backend: str = "inductor") -> int:
    """Learn to name the previous token. Exits with 1 if the compiled recurrence lacks the eager one's bits.

    Args:
        steps: Optimizer steps.
        backend: torch.compile's. Without a GPU, inductor needs a C++ compiler and aot_eager does not.
    """
    torch.manual_seed(0)
    device, vocabulary, hidden = "cuda" if torch.cuda.is_available() else "cpu", 16, 64
    embedding, mixer = nn.Embedding(vocabulary, hidden), Mixer(hidden, heads=2, steps=2)
    model = nn.Sequential(embedding, mixer, nn.Linear(hidden, vocabulary)).to(device)
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    for step in range(1, steps + 1):
        tokens = torch.randint(vocabulary, (8, 32), device=device)
        loss = F.cross_entropy(compiled(tokens)[:, 1:].flatten(0, 1), tokens[:, :-1].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step in (1, steps) or step % 50 == 0:
            print(f"step {step:4}  loss {loss.item():.3f}")

    # The compiler may round the layers around the recurrence differently, so both calls get the same inputs.
    inputs, results = [x.detach().requires_grad_() for x in mixer.inputs(embedding(tokens))], []
    for recur in (mixer.recur, torch.compile(mixer.recur, fullgraph=True, backend=backend)):
        out = recur(*inputs)
        results.append([x.contiguous().view(torch.uint8) for x in (out, *torch.autograd.grad(out, inputs, out))])
    differing = sum(int((a != b).sum()) for a, b in zip(*results, strict=True))
    print(f"compiled against eager, output and five gradients: {differing} bytes differ")
    return int(differing > 0)


if __name__ == "__main__":
    sys.exit(tyro.cli(main))
