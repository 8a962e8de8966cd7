"""Nothing escapes the manifest."""

import dataclasses

import pytest

from megatron_gdp.determinism import manifest
from megatron_gdp.determinism.command import Verify
from megatron_gdp.determinism.entry import kernel_name
from megatron_gdp.determinism.scan import KERNEL, gaps, scan

PACKAGE = manifest.sources(None)


def sites(tmp_path, source):
    (tmp_path / "op.py").write_text(source)
    return scan([tmp_path])


def test_the_manifest_lists_exactly_what_the_package_holds():
    entries, found = manifest.entries(), scan(PACKAGE)
    assert gaps(entries, PACKAGE) == []
    assert {site.name for site in found if site.what == KERNEL} == {
        kernel_name(kernel) for entry in entries.values() for kernel in entry.kernels
    }
    assert {name for entry in entries.values() for name in entry.covers} <= {site.name for site in found}


def test_a_library_call_needs_its_entry():
    entry, layers = manifest.entries()["library.embedding_gradient"], [PACKAGE[0] / "layers/embedding.py"]
    assert gaps({"": entry}, layers) == []
    for gap in gaps({"": dataclasses.replace(entry, covers=())}, layers) or [""]:
        assert "embedding._add_rows uses an accumulating scatter" in gap


def test_a_product_of_numpy_arrays_is_no_kernel(tmp_path):
    assert sites(tmp_path, "import numpy as np\nx = np.ones(2) @ np.ones(2)") == []


def test_verify_fails_on_an_unregistered_kernel(user_manifest, capsys):
    source = user_manifest(("def scale(x):", "@triton.jit\ndef extra(x):\n    tl.store(x, 0.0)\n\n\ndef scale(x):"))
    assert Verify(source).run() == 1
    [gap] = [line for line in capsys.readouterr().out.splitlines() if line.startswith("NOT COVERED")]
    assert source in gap and gap.endswith(".extra is a Triton kernel without an entry")


def test_kernels_are_found_however_they_are_launched(tmp_path):
    source = """
import triton as tr
from triton import jit
@tr.jit
def device_function(): return tl.program_id(0)
@tr.jit(do_not_specialize=["rows"])
def through_launch(rows): device_function()
@tr.autotune([], [])
@jit
def through_a_grid(): pass
@tr.jit
def through_a_table(): device_function[0] + device_function()
def wrapped(x): tl.store(x, 1)

kernel = jit(wrapped)
launch(module.through_launch, (1,))
through_a_grid[(1,)]()
launch({"wide": through_a_table}[kind], (1,))
"""
    found = {site.name for site in sites(tmp_path, source)}
    assert found == {"op.through_launch", "op.through_a_grid", "op.through_a_table", "op.wrapped"}


@pytest.mark.parametrize(
    ("line", "what"),
    [
        ("torch.compile(f)", "compiled code"),
        ("@torch.compile\n def g(): pass", "compiled code"),
        ("from torch import compile as fast; fast(f)", "compiled code"),
        ("from megatron.core.jit import jit_fuser; jit_fuser(f)", "compiled code"),
        ("x.index_add_(0, i, y)", "scatter"),
        ("torch.scatter_add(x, 0, i, y)", "scatter"),
        ("x.index_put_((i,), y, accumulate=True)", "scatter"),
        ("x.index_put_((i,), y, True)", "scatter"),
        ("torch.index_put(x, (i,), y, flag)", "scatter"),
        ("x.scatter_(0, i, y, reduce='add')", "scatter"),
        ("torch.bincount(i, y)", "scatter"),
        ("x @ y", "library"),
        ("x.bmm(y)", "library"),
        ("F.linear(x, y)", "library"),
        ("torch.nn.Linear(1, 1)", "library"),
        ("F.scaled_dot_product_attention(x, x, x)", "library"),
        ("torch.ops.mine.op(x)", "library"),
        ("from flash_attn import flash_attn_func as attend; attend(x)", "library"),
        ("x.index_put_((i,), y, accumulate=False); torch.index_put(x, (i,), y); x.scatter_(0, i, y)", None),
        ("from .ops import linear, matmul; linear(x, y); matmul(x, y); self.linear(x)", None),
        ("import re; re.compile('a'); torch.bincount(i); torch.compiler.disable(f)", None),
    ],
)
def test_library_calls_are_found(tmp_path, line, what):
    found = sites(tmp_path, f"import torch\nimport torch.nn.functional as F\ndef f():\n {line}\n")
    assert [what in site.what and site.name.startswith("op.f") for site in found] == ([True] if what else [])
