"""Two calls of a device function whose tuples flatten alike get a body each."""

import os
import subprocess
import sys

SCRIPT = """
import torch, triton, triton.language as tl
from megatron_gdp.determinism.compiling import _compiling
from megatron_gdp.ops.arithmetic.launch import launch

@triton.jit
def first_of_second(first, second):
    return second[0]

@triton.jit
def kernel(out, a, b, c):
    tl.store(out, first_of_second((a,), (b, c)))
    tl.store(out + 1, first_of_second((a, b), (c,)))

with _compiling(90) as compiled:
    launch(kernel, (1,), torch.zeros(2), 1.0, 2.0, 3.0)
print(compiled[0].asm["ttir"])
"""


def test_tuples_that_flatten_alike(tmp_path, pytestconfig):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    environment = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path), "PYTHONPATH": str(pytestconfig.rootpath)}
    code = subprocess.check_output([sys.executable, script], env=os.environ | environment, text=True)
    assert [line.split()[2] for line in code.splitlines() if "tt.store" in line] == ["%b", "%c"]
