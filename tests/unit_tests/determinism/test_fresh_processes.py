import os
import subprocess
import sys

SCRIPT = """
import hashlib, sys, torch
from megatron_gdp.ops import gated_delta_product, linear

device = "cuda" if torch.cuda.is_available() else "cpu"

def digest(tokens):
    torch.manual_seed(0)
    x, weight = (torch.randn(rows, 64, device=device).bfloat16().requires_grad_() for rows in (tokens, 96))
    q, k, v = (linear(x, weight) / 48).view(1, tokens, 3, 32).split(1, 2)
    out, _ = gated_delta_product(q, k, v, -v[..., 0].abs(), v[..., 1].sigmoid(), num_householder=1)
    tensors = (out.detach(), *torch.autograd.grad(out, (x, weight), torch.randn_like(out)))
    assert all(tensor.isfinite().all() and tensor.any() for tensor in tensors)
    return hashlib.sha256(b"".join(t.view(torch.uint8).cpu().numpy().tobytes() for t in tensors)).hexdigest()

for warm_up in sys.argv[1:]:
    digest(int(warm_up))
print(digest(150), digest(150))
"""


def test_processes_with_empty_caches_and_different_warm_up_agree_from_the_first_call(tmp_path, pytestconfig):
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", SCRIPT, *warm_up],
            env=os.environ | {"TRITON_CACHE_DIR": str(tmp_path / str(index))},
            cwd=pytestconfig.rootpath,
            stdout=subprocess.PIPE,
            text=True,
        )
        for index, warm_up in enumerate([[], ["7", "400"]])
    ]
    digests = [digest for process in processes for digest in process.communicate()[0].split()]
    assert len(digests) == 4 and len(set(digests)) == 1
