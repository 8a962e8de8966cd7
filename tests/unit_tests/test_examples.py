import json
import os
import re
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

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


def test_staggered_arrivals(capsys):
    assert example("staggered_arrivals.py")(requests=3, tokens=6, slots=2) == 0
    rows = re.findall(r"^(\w+) +(\d) .* of (\d+) +0$", capsys.readouterr().out, re.MULTILINE)
    assert [name + topk for name, topk, _ in rows] == ["none1", "ngram1", "mtp1", "eagle1", "eagle2", "dspark1"]
    assert all(int(drafted) > 0 for *_, drafted in rows[2:])


def test_compiled_model(device, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "examples")  # the compiler imports the module of the code that it traces
    from compiled_model import main

    assert main(steps=15, backend="inductor" if device.type == "cuda" else "aot_eager") == 0
    first, last = map(float, re.findall(r"loss (\S+)", capsys.readouterr().out))
    assert last < first - 0.3


def test_state_tracking_labels_are_prefix_products():
    names = runpy.run_path(str(ROOT / "examples/state_tracking.py"))
    matrices = torch.eye(3)[torch.tensor(names["GROUP"])]
    tokens, products = names["sequences"](4, 20)
    assert tokens[:, 0].eq(names["START"]).all() and products[:, 0].equal(tokens[:, 1])
    assert matrices[products[:, 1:]].equal(matrices[products[:, :-1]] @ matrices[tokens[:, 2:]])


def test_state_tracking_learns_and_is_plotted(tmp_path):
    example("state_tracking.py")(steps=5, batch=4, count=4, length=2, longest=5, out=tmp_path)
    results = [json.loads(file.read_text()) for file in tmp_path.glob("*.json")]
    assert [(run["loss"]["5"] < run["loss"]["1"] - 0.2, len(run["accuracy"])) for run in results] == [(True, 5)] * 3
    pytest.importorskip("matplotlib")
    runpy.run_path(str(ROOT / "tools/plot_state_tracking.py"))["main"](tmp_path)
    assert (tmp_path / "state_tracking.svg").read_text("utf-8").count("β in") == 3


def test_two_nodes_on_loopback(tmp_path):
    (tmp_path / "text.txt").write_text("some text " * 50)
    with socket.create_server(("127.0.0.1", 0)) as free:
        job = {
            "NODES": "2",
            "RANKS_PER_NODE": "1",
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(free.getsockname()[1]),
        }
    job |= {"PYTHON": sys.executable, "PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    flags = ["--data=text.txt", "--out=run", "--preset=tiny", "--steps=2", "--seq-length=16", "--micro-batch-size=1"]
    command = [ROOT / "examples/multi_node.sh", *flags]
    nodes = [subprocess.Popen(command, cwd=tmp_path, env=os.environ | job | {"NODE_RANK": rank}) for rank in "01"]
    try:
        assert [node.wait(600) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    about = json.loads((tmp_path / "run/iter_0000002/megatron_gdp.json").read_text())["training"]
    assert about["consumed_rows"] == 4 and about["arguments"]["use_distributed_optimizer"]
