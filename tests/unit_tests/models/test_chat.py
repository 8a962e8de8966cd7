import json
import shutil
from pathlib import Path

import pytest
import transformers

from megatron_gdp.models import ByteTokenizer, HuggingFaceTokenizer

FILE = Path(__file__).parents[2] / "fixtures/tokenizer.json"
TEMPLATE = """\
{{ bos_token }}
{% if tools %}
    {{- tools | tojson }}{{ tools[0] | tojson(indent=1) }}
{% endif %}
{% for message in messages %}
    {% if message.role == 'note' %}{% continue %}{% endif %}
    {% if message.role not in ('user', 'assistant') %}{{ raise_exception('no role ' + message.role) }}{% endif %}
    {% generation %}<turn>{{ message.content | trim }}{{ eos_token }}{% endgeneration %}
{% endfor %}
{% if add_generation_prompt %}{{ 'think' if enable_thinking else 'answer' }} {{ strftime_now('%%') }}{% endif %}
"""
MESSAGES = [
    {"role": "user", "content": " a <b> é"},
    {"role": "note", "content": "c"},
    {"role": "assistant", "content": "{{ ab }}"},
]
SETTINGS = {
    "tokenizer_class": "PreTrainedTokenizerFast",
    "eos_token": "</s>",
    "bos_token": "</s>",
    "added_tokens_decoder": {"265": {"content": "<turn>", "special": True, "normalized": False}},
}


def with_template(template):
    return HuggingFaceTokenizer(FILE.read_text(), companions={"chat_template.jinja": template})


@pytest.mark.parametrize("place", ["settings", "named", "file"])
def test_the_ids_are_those_of_transformers(tmp_path, place):
    shutil.copy(FILE, tmp_path)
    named = [{"name": "default", "template": TEMPLATE}, {"name": "tool_use", "template": "tools" + TEMPLATE}]
    template = {"settings": TEMPLATE, "named": named, "file": "overruled"}[place]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(SETTINGS | {"chat_template": template}))
    if place == "file":
        (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    ours, peer = HuggingFaceTokenizer.load(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path)
    tools = [{"name": "<é>", "description": "b"}]
    for variables in ({}, {"add_generation_prompt": False}, {"enable_thinking": True, "tools": tools}):
        expected = peer.apply_chat_template(MESSAGES, return_dict=False, **{"add_generation_prompt": True} | variables)
        assert ours.chat_prompt(MESSAGES, **variables) == expected and 265 in expected


def test_files_saved_on_windows_give_the_same_ids(tmp_path):
    found = []
    for encoding, newline in (("utf-8", "\n"), ("utf-8-sig", "\r\n")):
        texts = {"tokenizer.json": FILE.read_text(), "tokenizer_config.json": json.dumps(SETTINGS, indent=1)}
        for name, text in (texts | {"chat_template.jinja": TEMPLATE}).items():
            (tmp_path / name).write_text(text, encoding, newline=newline)
        found.append(HuggingFaceTokenizer.load(tmp_path).chat_prompt(MESSAGES))
    assert found[0] == found[1]


@pytest.mark.parametrize(
    ("tokenizer", "messages", "message"),
    [
        (ByteTokenizer(), MESSAGES, "no chat template"),
        (HuggingFaceTokenizer.load(FILE), MESSAGES, "no chat template"),
        (with_template(TEMPLATE), "Hi", "messages is 'Hi'"),
        (with_template(TEMPLATE), [], r"messages is \[\]"),
        (with_template(TEMPLATE), [{"role": "user", "text": "Hi"}], r"messages\[0\] has the keys"),
        (with_template(TEMPLATE), [{"role": "narrator", "content": "Hi"}], "no role narrator"),
        (with_template("{% if %}"), MESSAGES, "the chat template failed"),
        (with_template("{{ messages.__class__.__name__ }}"), MESSAGES, "unsafe"),
        (with_template("{{ messages.clear() }}"), MESSAGES, "unsafe"),
    ],
)
def test_mistakes_are_named(tokenizer, messages, message):
    with pytest.raises(ValueError, match=message):
        tokenizer.chat_prompt(messages)
