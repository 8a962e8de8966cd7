"""The benchmark's bookkeeping, on made-up times. Its measurements need a GPU and the peers."""

import json
import os
import time
from dataclasses import replace
from unittest import mock

import performance_page
import pytest
import triton
from benchmarks import floors, session, sizes
from benchmarks.agreement import agreement
from benchmarks.baseline import against, check_out
from benchmarks.cases import TRIALS, select
from benchmarks.results import ROOT, Record, compare, source_hashes
from benchmarks.timing import summarize
from benchmarks.tuning import likeliest

from megatron_gdp.determinism.workers import Lost
from megatron_gdp.models import preset

TIMES = {
    "ours": [1, 1, 1, 2],
    "megatron-core": [9, 9, 9, 18],
    "flashinfer": [1, 2, 4, 64],
    "flash-linear-attention": [2, 4, 8, 4],
}
HEADER = {"gpu": "GPU", "versions": {}, "sources": {"a.py": "1"}, "autotune_candidates": 1, "baseline": None}


def results(case, times):
    """`times` has each contender's time at each size, and None where it failed."""
    left = {contender: iter(values) for contender, values in times.items()}
    drawn = {trial: next(left[trial.contender]) for trial in select((case,))}
    return {trial: summarize([us]) if us else {"error": "it broke"} for trial, us in drawn.items()}


@pytest.fixture(autouse=True)
def environment():
    """A session sets variables for its workers."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture
def workers(monkeypatch):
    """Sessions get workers that log their orders and give `answers[contender, stage]`, or else a good answer."""

    class Worker:
        log, answers = [], {}

        def __init__(self, work, timeout):
            self.stopped = False

        def run(self, order):
            trial, stage = order
            self.stopped = False
            self.log.append((trial.contender, stage))
            answer = self.answers.get((trial.contender, stage))
            while answer == "hang" and not self.stopped:
                time.sleep(0.001)
            good = {"sample": [3.0, 4.0], "graph": True} if stage == "prepare" else {"us": 1.0 + len(self.log)}
            return Lost("killed") if answer == "hang" else answer or ({} if stage == "finish" else good)

        def stop(self):
            self.stopped = True

    monkeypatch.setattr(session, "Worker", Worker)
    return Worker


def test_the_sizes_are_the_presets():
    config = preset("800m")
    assert config.hybrid_layer_pattern == sizes.PATTERN
    assert (config.hidden_size, config.ffn_hidden_size, config.vocab_size) == (sizes.HIDDEN, sizes.FFN, sizes.VOCAB)
    assert (config.num_attention_heads, config.num_query_groups, config.kv_channels) == sizes.ATTENTION
    mixer = config.mamba_num_heads, config.mamba_num_groups, config.mamba_state_dim, config.mamba_head_dim
    assert (*mixer, config.gdp_num_householder) == sizes.Shape()


def test_cases_are_selected_by_name_family_or_group():
    assert {trial.case for trial in select(("decode-b1", "gemm"))} == {"decode-b1", "gemm-small", "gemm-large"}
    assert select(("core",)) + select(("stages", "wide")) == TRIALS
    with pytest.raises(ValueError, match="--cases 'decode-b' matches no case"):
        select(("decode-b",))


def test_the_speedup_is_against_the_fastest_peer_at_each_size():
    [case] = compare(results("prefill", TIMES), {})
    assert [size["speedup"] for size in case["sizes"]] == [1, 2, 4, 2]
    assert case["speedup"] == pytest.approx(2) and case["speedups"]["megatron-core"] == pytest.approx(9)
    assert case["peer"] == "flashinfer, flash-linear-attention"


@pytest.mark.parametrize(("rows", "bound", "least"), [(1, "bytes", 20.4), (1000, "FLOPs", 2000)])
def test_the_floor_is_the_slower_of_bytes_and_flops(rows, bound, least):
    ours, peer = (replace(trial, floor=floors.gemm(rows, 100, 100)) for trial in select(("train-op-grouped",)))
    [case] = compare({ours: {"us": 4000}, peer: {"us": 1}}, {"bytes_per_us": 1e3, "flops_per_us": 1e4})
    assert case["sizes"][0]["floor"] == {"bound": bound, "us": least, "share": least / 4000}


def test_work_that_waits_for_the_host_counts_with_its_best_round():
    assert summarize([3, 1, 2])["us"] == 2 and summarize([3, 1, 2], graph=False)["us"] == 1


def test_an_engine_must_agree_beyond_the_token_that_its_prefill_gives():
    ours = {"tokens": [[1, 2, 3, 4], [5, 6, 7, 8]]}
    assert agreement(ours, {"tokens": [[1, 2, 3, 0], [0, 6, 7, 8]]}, 0.05) == {"token_agreement": 2 / 3}
    assert "only 0% of its tokens" in agreement(ours, {"tokens": [[1, 0, 3, 4], [5, 0, 7, 8]]}, 0.05)["error"]


def test_contenders_alternate_and_one_with_another_output_is_not_timed(workers):
    ours, wrong, right, *_ = trials = [replace(trial, rounds=2) for trial in select(("verify-b1",))[:3]]
    workers.answers[wrong.contender, "prepare"] = {"sample": [3.0, 5.0], "graph": True}
    found = session.Session(trials, 1).race(trials, 60)
    assert workers.log[3:7] == [("ours", 0), (right.contender, 0), (right.contender, 1), ("ours", 1)]
    assert found[ours]["rounds_us"] == [5, 8] and found[right]["relative_difference"] == 0
    assert found[wrong]["error"] == "its output is 0.2 from ours, over 0.05" and "us" not in found[wrong]


@pytest.mark.parametrize(("gradient", "timed"), [([3.0, 4.0], True), ([3.0, 9.0], False)])
def test_contenders_that_do_not_fit_together_run_in_turn_and_are_still_compared(workers, gradient, timed):
    ours, peer = trials = select(("train-step",))
    workers.answers[peer.contender, "prepare"] = {"sample": gradient, "graph": False}
    [found] = session.Session(trials, 1, gib=80).races([trials], 60)
    assert [contender for contender, _ in workers.log] == ["ours"] * 5 + [peer.contender] * 5
    assert "us" in found[ours] and ("us" in found[peer]) == timed == ("error" not in found[peer])


def test_a_hung_trial_loses_only_itself_and_its_process_waits_for_the_others(workers):
    first, second, other = select(("decode-b1",)), select(("decode-b32",)), select(("train-op-grouped",))
    workers.answers["flashinfer", 0] = "hang"
    races = list(session.Session(first + second + other, 1).races([first, second, other], 0.2))
    assert [list(race) for race in races] == [first, other, second]
    assert "stopped after" in races[0][first[2]]["error"] and "us" in races[0][first[0]]


def test_a_baseline_must_give_our_bits_unless_they_changed(tmp_path):
    package = check_out(str(ROOT), tmp_path)
    for same_bits in (True, False):
        ours, rival = against(select(("decode-b1",)), package, same_bits)
        assert rival.package == str(ROOT / "megatron_gdp") and rival.process != ours.process
        assert ("error" in agreement({"sample": [1.0]}, {"sample": [1.001]}, rival.tolerance)) == same_bits
    with pytest.raises(ValueError, match="--baseline is 'no-such-commit'"):
        check_out("no-such-commit", tmp_path)


@pytest.mark.parametrize(("sources", "kept"), [(HEADER["sources"], ["prefill"]), ({"a.py": "2"}, [])])
def test_earlier_cases_stay_only_if_the_code_is_the_same(tmp_path, sources, kept):
    path = tmp_path / "results.json"
    Record(path, HEADER).write(results("prefill", TIMES), {})
    Record(path, HEADER | {"sources": sources}).write(results("engine-b1", TIMES), {})
    assert [case["case"] for case in json.loads(path.read_text())["cases"]] == [*kept, "engine-b1"]


def test_the_page_shows_losses_and_a_failed_peer_gives_no_speedup():
    cases = compare(results("prefill", TIMES | {"flashinfer": [None, 0.5, 4, 64]}), {})
    assert cases[0]["speedup"] is None and cases[0]["speedups"]["flashinfer"] is None
    text = performance_page.page(HEADER | {"ceilings": {}, "cases": cases})
    assert "| 1x8192 | 1.0 µs | flashinfer | failed | no result |" in text
    assert "| 0.5 µs | **0.50×** |" in text and "## Where a peer wins\n\n- `prefill`: 4x4096 (0.50×)\n" in text


def test_one_command_writes_the_page_the_chart_and_the_readmes_table(tmp_path):
    pytest.importorskip("matplotlib")
    path, readme = tmp_path / "docs/performance.json", tmp_path / "README.md"
    Record(path, HEADER | {"sources": source_hashes()}).write(results("prefill", TIMES), {})
    readme.write_text("no markers")
    with pytest.raises(SystemExit, match="lacks the lines"):
        performance_page.main(path, tmp_path)
    readme.write_text("before\n<!-- speed -->\nstale\n<!-- /speed -->\nafter")
    performance_page.main(path, tmp_path)
    text = readme.read_text()
    assert text.startswith("before\n<!-- speed -->\n![") and text.endswith("| 2.00× |\n<!-- /speed -->\nafter")
    assert "stale" not in text and "2.00×" in path.with_suffix(".svg").read_text()
    assert "`prefill`" in path.with_suffix(".md").read_text()


def test_a_peer_tries_the_launch_settings_that_have_won_before_any_other():
    configs = [triton.Config({"BK": tile}, warps) for tile in (32, 64, 128) for warps in (2, 4, 8)]
    tried = likeliest("chunk_scaled_dot_kkt_fwd_kernel", configs, 3)
    assert [(config.kwargs["BK"], config.num_warps) for config in tried] == [(64, 2), (128, 2), (32, 4)]


def test_figures_from_other_sources_are_marked_as_older():
    document = HEADER | {"ceilings": {}, "cases": compare(results("prefill", TIMES), {})}
    for sources, older in ((source_hashes(), False), (source_hashes() | {"tools/benchmark.py": "0"}, True)):
        timed = document | {"sources": sources}
        texts = performance_page.page(timed), performance_page.readme("<!-- speed --><!-- /speed -->", timed)
        assert all(("from older code" in text) == older for text in texts)
