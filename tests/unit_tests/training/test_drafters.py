import dataclasses
import json
import runpy
from pathlib import Path

import pytest
import torch

from megatron_gdp.models import ByteTokenizer, build_model, load_checkpoint, preset, save_checkpoint

SMALL = ["--micro-batch-size", 2, "--log-interval", 2]
DSPARK = ["--dspark-block-size", 3, "--dspark-markov-rank", 16]
BOTH = ["--drafters", "eagle", "dspark", "--unroll-steps", 2, "--eagle-taps", 0, 2, *DSPARK, "--lr", 0.01]


def weights(folder):
    return dict(load_checkpoint(folder)[0].named_parameters())


def changed(before, after):
    """The top-level modules with a weight that is new or has other bytes."""
    same = {key for key in before if torch.equal(before[key].view(torch.uint8), after[key].view(torch.uint8))}
    return {key.split(".")[0] for key in after.keys() - same}


@pytest.fixture(scope="module")
def target(new_run):
    run = new_run(24, *SMALL, "--hybrid-layer-pattern", "M*-/*-")
    assert run.train() == 0
    return run


@pytest.fixture(scope="module")
def heads(new_run, target):
    run = new_run(12, *SMALL, "--pretrained-checkpoint", target.out, *BOTH, "--save-interval", 9)
    assert run.train() == 0
    return run


def test_every_head_learns_and_is_reported_by_depth(target, heads):
    for run, name, depths in ((target, "mtp", 1), (heads, "eagle", 2), (heads, "dspark", 3)):
        first, last = (run.summary["train"][index][name] for index in (0, -1))
        assert len(run.summary["validation"][-1][name]["accuracy"]) == depths
        assert all(after < 0.85 * before for before, after in zip(first["loss"], last["loss"], strict=True))
        assert last["accuracy"][0] > 0.3


def test_the_target_and_its_other_heads_keep_their_bytes(new_run, target, heads):
    assert changed(weights(target.out), weights(heads.out)) == {"eagle", "dspark"}
    again = new_run(2, *SMALL, "--pretrained-checkpoint", heads.out, "--drafters", "mtp", "dspark")
    assert again.train() == 0
    assert changed(weights(heads.out), weights(again.out)) == {"mtp", "dspark"}


def test_fine_tuning_trains_mtp_with_the_model_unless_its_weight_is_0(new_run, heads):
    for more, expected in (([], {"mtp"}), (["--mtp-loss-scaling-factor", 0], set())):
        run = new_run(1, *SMALL, "--pretrained-checkpoint", heads.out, "--lr", 0.01, *more)
        assert run.train() == 0
        assert changed(weights(heads.out), weights(run.out)) == {"embedding", "decoder", "output_layer"} | expected


@pytest.mark.parametrize("fields", [{"dtype": "float16"}, {"enable_mhc_connections": True}], ids=["float16", "mhc"])
def test_other_targets_are_frozen_too(new_run, tmp_path, fields):
    save_checkpoint(
        build_model(dataclasses.replace(preset("tiny"), hybrid_layer_pattern="M*-", **fields)),
        ByteTokenizer(),
        tmp_path,
    )
    run = new_run(1, *SMALL, "--pretrained-checkpoint", tmp_path, *BOTH, "--drafters", "mtp", "eagle", "dspark")
    assert run.train() == 0
    assert changed(weights(tmp_path), weights(run.out)) == {"mtp", "eagle", "dspark"}


def test_resuming_heads_is_exact_however_often_it_validates(new_run, target, heads, capsys):
    run = new_run(12, *SMALL, "--pretrained-checkpoint", target.out, *BOTH, "--load", heads.out / "iter_0000009")
    assert run.train("--unroll-steps", 3) == 1 and "--unroll-steps is 3 and was 2" in capsys.readouterr().err
    assert run.train("--eval-interval", 10) == 0
    assert changed(weights(heads.out), weights(run.out)) == set()
    ours, theirs = ([entry["dspark"] for entry in each.summary["train"]] for each in (run, heads))
    assert ours == theirs
    assert "\n  eagle   loss " in capsys.readouterr().out


def test_resuming_with_mtp_is_exact(new_run):
    unbroken, run = (new_run(3, *SMALL, "--hybrid-layer-pattern", "*-/*-/*-") for _ in range(2))
    assert unbroken.train("--save-interval", 1) == 0 and run.train("--load", unbroken.out / "iter_0000001") == 0
    run.assert_same_bits(unbroken)


@pytest.mark.parametrize(
    ("pretrained", "flags", "message"),
    [
        (False, "--drafters eagle", "--pretrained-checkpoint with it"),
        (False, "--eagle-taps 1", "--drafters eagle with it"),
        (False, "--mtp-loss-scaling-factor 0.2", "--mtp-num-layers with it"),
        (False, "--hybrid-layer-pattern M-/M-", "the MTP block 'M-'"),
        (True, "--drafters eagle --dspark-num-layers 2", "--drafters dspark with it"),
        (True, "--drafters dspark --unroll-steps 2", "--drafters eagle or mtp with it"),
        (True, "--drafters dspark --dspark-anchors 33", "at most --seq-length, 32"),
        (True, "--drafters eagle --eagle-taps 3", "layer numbers from 0 to 2"),
        (True, "--mtp-num-layers 2", "--mtp-num-layers is 2; expected 1"),
    ],
)
def test_flags_that_would_do_nothing_or_cannot_work_are_refused(new_run, target, capsys, pretrained, flags, message):
    run = new_run(1, *(["--pretrained-checkpoint", target.out] if pretrained else []), *flags.split())
    assert run.train() == 1 and message in capsys.readouterr().err and not run.out.exists()


def test_the_example_trains_all_three_and_holds_its_prompts_out(tmp_path):
    example = runpy.run_path(str(Path(__file__).parents[3] / "examples/train_drafters.py"))
    assert example["main"](tmp_path, "cpu", model_steps=1, drafter_steps=1, vocab_size=300) == 0
    model, tokenizer = load_checkpoint(tmp_path / "drafters")
    assert model.model_config.drafters == ("mtp", "eagle", "dspark")
    prompts = [json.loads(line)["text"] for line in (tmp_path / "prompts.jsonl").read_text().splitlines()]
    ids = torch.frombuffer(bytearray((tmp_path / "data/tokens.bin").read_bytes()), dtype=torch.uint16)
    trained_on = tokenizer.decode(ids.tolist())
    assert prompts and not any(prompt in trained_on for prompt in prompts)
