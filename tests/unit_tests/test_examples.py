import re
import runpy
from pathlib import Path

import pytest

from megatron_gdp.models import ByteTokenizer, build_model, preset, save_checkpoint

ROOT = Path(__file__).parents[2]


def example(name):
    return runpy.run_path(str(ROOT / "examples" / name))["main"]


def test_equal_bits(capsys):
    assert example("equal_bits.py")(preset="tiny", requests=4, tokens=10) == 0
    printed = capsys.readouterr().out
    accepted, drafted = re.search(r"batched, leaked drafts, graphs.* (\d+)/(\d+)", printed).groups()
    assert 0 < int(accepted) < int(drafted)


def test_demo(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    assert example("demo.py")(steps=2, tokens=4, runs=tmp_path) == 0
    assert re.search(r"differing logprobs: +0 of 32", capsys.readouterr().out)


@pytest.mark.parametrize(("page", "count"), [("inference.md", 1), ("drafters.md", 2)])
def test_the_snippets_of_the_inference_pages_run(page, count):
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.DOTALL)
    assert len(snippets) == count
    for snippet in snippets:
        exec(snippet, {})


def test_measure_drafters(tmp_path, capsys):
    model = build_model(preset("tiny").with_drafter("eagle"))
    save_checkpoint(model, ByteTokenizer(), tmp_path / "model")
    (prompts := tmp_path / "prompts.jsonl").write_text('{"text": "abab"}\n{"text": "def f"}\n')
    assert example("measure_drafters.py")(tmp_path / "model", prompts, (2,), 3, tokens=5, runs=1) == 0
    rows = re.findall(r"^(\S.*?) +\d\.\d\d .* 0 +0$", capsys.readouterr().out, re.MULTILINE)
    assert rows == ["n-gram", "EAGLE chain", "EAGLE tree", "random EAGLE"]


def test_long_prompt(capsys):
    assert example("long_prompt.py")(shortest=70, longest=140, tokens=2) == 0
    assert re.findall(r"(\d+) of (\d+)", capsys.readouterr().out) == [("0", "73"), ("0", "143")]
