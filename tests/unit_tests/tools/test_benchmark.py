"""The benchmark's bookkeeping. Its measurements need a GPU and the peers."""

import json

import pytest
from benchmarks import inputs
from benchmarks.cases import select
from benchmarks.results import compare
from performance_page import page

from megatron_gdp.models import preset


def results(case, times):
    """`times` has each contender's time at each size, and None where it failed."""
    left = {contender: iter(values) for contender, values in times.items()}
    drawn = {trial: next(left[trial.contender]) for trial in select((case,))}
    return {trial: {"us": us, "graph": True} if us else {"error": "it broke"} for trial, us in drawn.items()}


TIMES = {
    "ours": [1, 1, 1, 2],
    "megatron-core": [9, 9, 9, 18],
    "flashinfer": [1, 2, 4, 64],
    "flash-linear-attention": [2, 4, 8, 4],
}


def test_the_shapes_are_the_presets():
    config = preset("800m")
    assert config.hybrid_layer_pattern == inputs.PATTERN
    assert (config.hidden_size, config.ffn_hidden_size, config.vocab_size) == (inputs.HIDDEN, inputs.FFN, inputs.VOCAB)
    assert (config.mamba_num_heads, config.mamba_num_groups) == (inputs.H, inputs.G)
    assert (config.mamba_state_dim, config.mamba_head_dim, config.gdp_num_householder) == (inputs.K, inputs.V, inputs.M)


def test_cases_are_selected_by_name_or_family():
    assert {trial.case for trial in select(("decode-b1", "gemm"))} == {"decode-b1", "gemm-small", "gemm-large"}
    with pytest.raises(ValueError, match="--cases 'decode-b' matches no case"):
        select(("decode-b",))


def test_the_speedup_is_against_the_fastest_peer_at_each_size():
    [case] = compare(results("prefill", TIMES))
    assert [size["speedup"] for size in case["sizes"]] == [1, 2, 4, 2]
    assert case["speedup"] == pytest.approx(2) and case["speedups"]["megatron-core"] == pytest.approx(9)
    assert case["peer"] == "flashinfer, flash-linear-attention"


def test_a_failed_peer_gives_no_speedup_and_loses_no_other_result():
    [case] = compare(results("prefill", TIMES | {"flashinfer": [None, 2, 4, 64]}))
    assert case["speedup"] is None and case["speedups"]["flashinfer"] is None
    document = {"gpu": "GPU", "versions": {}, "autotune_candidates": 1, "cases": [case]}
    text = page(json.loads(json.dumps(document)))
    assert "| 1x8192 | 1.0 | 9.0 | failed | 2.0 | no result |" in text
    assert "| speed-up against each |  | 9.00× | no result | 3.36× | no result |" in text
