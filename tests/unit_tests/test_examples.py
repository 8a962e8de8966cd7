import re
import runpy
from pathlib import Path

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


def test_the_snippets_of_the_inference_page_run():
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "inference.md").read_text("utf-8"), re.DOTALL)
    assert len(snippets) == 2
    for snippet in snippets:
        exec(snippet, {})


def test_long_prompt(capsys):
    assert example("long_prompt.py")(shortest=70, longest=140, tokens=2) == 0
    assert re.findall(r"(\d+) of (\d+)", capsys.readouterr().out) == [("0", "73"), ("0", "143")]
