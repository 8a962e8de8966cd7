import dataclasses
import json

import pytest

from megatron_gdp.training.command import parse

FLAGS = "--data é📖.txt --out run --steps 4 --lr 1e-3 --split 95,5 --eagle-taps 1 3 --sequence-parallel"
FLAGS += " --qk-layernorm False --hybrid-layer-pattern=-M*"
YAML = """\
# A comment
data-path: é📖.txt
out: run
steps: 4  # and another
lr: 1e-3
split: 95,5
eagle_taps: [1, 3]
--sequence-parallel: yes
use_distributed_optimizer: false
qk_layernorm: false
hybrid-layer-pattern: "-M*"
min_lr:
"""
JSON = {"data": "é📖.txt", "out": "run", "steps": 4, "lr": 1e-3, "split": "95,5", "eagle_taps": [1, 3], "min_lr": None}
JSON |= {"sequence_parallel": True, "qk_layernorm": False, "hybrid_layer_pattern": "-M*"}


def parsed(folder, content, *flags):
    (folder / "run.yaml").write_bytes(content)
    return dataclasses.replace(parse([*flags, "--config", str(folder / "run.yaml")]), config=None)


@pytest.mark.parametrize(
    "text",
    [
        YAML,
        "\ufeff" + YAML.replace("\n", "\r\n"),
        "\n" + YAML.replace("\n", "\n\n").rstrip(),
        json.dumps(JSON, indent="\t"),
    ],
    ids=["clean", "windows", "blank lines", "json"],
)
def test_a_file_says_what_its_flags_do(tmp_path, text):
    assert parsed(tmp_path, text.encode()) == parse(FLAGS.split())


def test_the_command_line_overrides_the_file_and_owns_its_mistakes(tmp_path):
    more = ["--steps=9", "--no-sequence-parallel", "--eagle-taps", "2"]
    assert parsed(tmp_path, YAML.encode(), *more) == parse([*FLAGS.split(), *more]) != parse(FLAGS.split())
    with pytest.raises(ValueError, match="^--steps is 0"):
        parsed(tmp_path, YAML.encode(), "--steps=0")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"sead: 1", "Unrecognized options: --sead; did you mean --seed"),
        (b"seed: one", "--seed is 'one'; expected an integer"),
        (b"seed: -1", "--seed is -1; expected 0 or"),
        (b"seed: [1]", "--seed has a nested value"),
        (b"steps: 5", "--steps is given twice"),
        (b"parse_special_tokens: maybe", ".* expected true or false"),
        (b"config: other.yaml", "this key is no setting"),
        (b"seed = 1", ".* expected YAML or JSON"),
        (b"json_key: \x07", ".* expected YAML or JSON"),
        (b"json_key: \xe9", "byte 0xe9 is not valid utf-8; save it as UTF-8$"),
    ],
)
def test_a_mistake_is_named_with_its_line(tmp_path, line, message):
    with pytest.raises(ValueError, match=f"run.yaml, line 13: {message}"):
        parsed(tmp_path, YAML.encode() + line)
