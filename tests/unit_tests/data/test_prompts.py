import pytest

from megatron_gdp.data import documents
from megatron_gdp.data.options import TextOptions
from megatron_gdp.data.prompts import read_prompts


@pytest.mark.parametrize(
    "change",
    [str, "\ufeff{}".format, "\n \n{}\n\n".format, str.rstrip, lambda text: text.replace("\n", "\r\n")],
    ids=["clean", "mark", "blank ends", "no final newline", "crlf"],
)
@pytest.mark.parametrize(
    ("name", "text", "whole", "prompts"),
    [
        ("a.txt", " a \n\né\n", False, [" a ", "é"]),
        ("a.json", " a \n\né\n", True, [" a \n\né"]),
        ("a.jsonl", '{"text": "a\\nb\\n"}\n\n{"text": "é"}\n', False, ["a\nb\n", "é"]),
    ],
)
def test_files_as_people_save_them_give_the_same_prompts(tmp_path, monkeypatch, change, name, text, whole, prompts):
    monkeypatch.setattr(documents, "PIECE_CHARACTERS", 2)
    (tmp_path / name).write_bytes(change(text).encode())
    assert read_prompts(tmp_path / name, TextOptions(), whole) == prompts


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"a\n\xe9\n", "a.txt, line 2: byte 0xe9"),
        ("a.txt", b" \n", "a.txt holds no text"),
        ("a.jsonl", b'{"prompt": "a"}', "a.jsonl, line 1: .* --json-key"),
        ("a.jsonl", b'{"text": "a"}\n' + b"[" * 100_000, "a.jsonl, line 2: it cannot be read as JSON"),
    ],
    ids=["encoding", "empty", "key", "nesting"],
)
def test_a_bad_file_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_prompts(tmp_path / name, TextOptions())
