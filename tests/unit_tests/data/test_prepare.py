import gzip
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder

from megatron_gdp.cli import main
from megatron_gdp.data import documents, encoder
from megatron_gdp.data.documents import Piece
from megatron_gdp.data.options import TextOptions
from megatron_gdp.models import ByteTokenizer, HuggingFaceTokenizer

TOKENIZER = Path(__file__).parents[2] / "fixtures/tokenizer.json"
WITH_TOKENIZER = ["--tokenizer-model", str(TOKENIZER), "--eos-token", "</s>"]
DOCUMENTS = ["ab é\n\nc\n", "a b\n"]
TEXT = "<|endoftext|>\n".join(DOCUMENTS)
JSON_LINES = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in DOCUMENTS)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(*flags, out="out"):
    return main(["prepare-data", *flags, "--out", out])


def prepare(*flags, out="out"):
    """The sequences, as Megatron reads them."""
    assert run(*flags, out=out) == 0
    dataset = IndexedDataset(f"{out}/tokens")
    return [dataset[i].tolist() for i in range(len(dataset))]


def texts(*flags, out="out"):
    return [bytes(ids).decode() for ids in prepare(*flags, out=out)]


def parquet(**columns):
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.table(columns), sink, row_group_size=100)
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize(("name", "clean"), [("a.txt", TEXT), ("a.jsonl", JSON_LINES)], ids=["text", "jsonl"])
@pytest.mark.parametrize(
    ("change", "encoding"),
    [
        (lambda text: text, "utf-8"),
        (lambda text: "\ufeff" + text, "utf-8"),
        (lambda text: text.replace("\n", "\r\n"), "utf-8"),
        (lambda text: text.replace("\n", "\r"), "utf-8"),
        (lambda text: text.rstrip(), "utf-8"),
        (lambda text: "\n \n" + text + "\n\t\n", "utf-8"),
        (lambda text: text.replace("}\n", "}\n\n").replace("|>\n", "|> \n\n<|endoftext|>\n"), "utf-8"),
        (lambda text: text, "utf-16"),
        (lambda text: text, "cp1252"),
    ],
    ids=["clean", "mark", "crlf", "cr", "no final newline", "blank ends", "blanks between", "utf-16", "cp1252"],
)
def test_files_as_people_save_them_give_the_same_tokens(name, clean, change, encoding):
    Path(name).write_bytes(change(clean).encode(encoding))
    assert texts(name, "--encoding", encoding) == DOCUMENTS


def test_a_folder_of_every_format_is_read_in_the_order_of_its_paths(caplog):
    files = {
        "in/b/1.parquet": parquet(id=[1, 2, 3], text=["3", " ", "4"]),
        "in/a.jsonl.gz": gzip.compress(b'{"text": "1"}\n{"text": ""}\n{"text": "2"}'),
        "in/c.TXT": b"5",
        "in/d.ndjson.zst": pyarrow.compress(b'{"text": "6"}', "zstd", asbytes=True),
        "in/empty.txt": b"",
        "in/info.json": b"{}",
        "in/.cache/e.txt": b"hidden",
        "first.md": b"0",
    }
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content)
    assert texts("first.md", "in") == ["0\n", "1", "2", "3", "4", "5\n", "6"]
    assert "skipping 1 file(s) such as in/info.json" in caplog.text


def test_a_link_back_to_its_own_folder_is_refused(capsys):
    Path("in").mkdir()
    Path("in/a.txt").write_text("a")
    Path("in/again").symlink_to(".")
    assert run("in") == 2 and "in/again leads back" in capsys.readouterr().err


def test_flags_choose_the_format_the_key_and_the_separator():
    Path("a").write_text('{"body": "x"}\n\n{"body": "y"}\n')
    assert texts("a", "--input-format", "jsonl", "--json-key", "body") == ["x", "y"]
    assert texts("a", "--document-separator", "", out="paragraphs") == ['{"body": "x"}\n', '{"body": "y"}\n']


@pytest.mark.parametrize("model", ["BPE", "Unigram"])
def test_text_that_spells_a_special_token_stays_text(model):
    definition = json.loads(TOKENIZER.read_bytes())
    if model == "Unigram":
        pieces = sorted(definition["model"]["vocab"], key=definition["model"]["vocab"].get)
        definition["model"] = {"type": model, "unk_id": 0, "vocab": [[p, -1.0] for p in pieces], "byte_fallback": True}
    Path("tokenizer.json").write_text(json.dumps(definition))
    Path("a.jsonl").write_text('{"text": "a</s>b"}\n{"text": "c</s>"}\n')
    flags = ["a.jsonl", "--tokenizer-model", "tokenizer.json", "--eos-token", "</s>"]
    plain, tokenizer = prepare(*flags), HuggingFaceTokenizer.load("tokenizer.json")
    assert [(ids.count(1), ids[-1]) for ids in plain] == [(1, 1), (1, 1)]
    assert [tokenizer.decode(ids) for ids in plain] == ["a</s>b", "c</s>"]
    assert [ids.count(1) for ids in prepare(*flags, "--parse-special-tokens", out="parsed")] == [2, 1]


def test_a_separator_inside_a_line_stays_text_and_is_pointed_out(caplog):
    Path("a.txt").write_text("one\nGPT-2 has <|endoftext|> too\n")
    assert texts("a.txt") == ["one\nGPT-2 has <|endoftext|> too\n"]
    assert "a.txt, line 2" in caplog.text


def test_any_number_of_workers_writes_the_bytes_of_megatrons_builder(monkeypatch):
    monkeypatch.setattr(encoder, "BLOCK_CHARACTERS", 200)
    random = np.random.default_rng(0)
    made = ["a" + "".join(random.choice(list("abc é\n"), size)) for size in random.integers(0, 300, 500)]
    Path("a.parquet").write_bytes(parquet(text=made))
    tokenizer, builder = HuggingFaceTokenizer.load(TOKENIZER), IndexedDatasetBuilder("megatron.bin", np.uint16)
    for ids in ([*tokenizer.encode(text), 1] for text in made):
        builder.add_document(np.array(ids), [len(ids)])
    builder.finalize("megatron.idx")
    for workers in "15":
        assert run("a.parquet", *WITH_TOKENIZER, "--workers", workers, out=workers) == 0
        for suffix in ("bin", "idx"):
            assert Path(f"{workers}/tokens.{suffix}").read_bytes() == Path(f"megatron.{suffix}").read_bytes()


def test_ids_beyond_16_bits_are_kept():
    model = {"type": "WordLevel", "unk_token": "0", "vocab": {str(i): i for i in range(65537)}}
    plain = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}, "model": model}
    Path("tokenizer.json").write_text(json.dumps(plain))
    Path("a.txt").write_text("65536 7")
    assert prepare("a.txt", "--tokenizer-model", "tokenizer.json") == [[65536, 7]]


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_a_long_document_is_several_sequences_with_one_end(monkeypatch, name):
    monkeypatch.setattr(documents, "PIECE_CHARACTERS", 8)
    text = "abc\nabc\nab\n" + "c" * 10 + "\n"
    Path(name).write_text(text if name == "a.txt" else json.dumps({"text": text}))
    assert texts(name, out="bytes") == ["abc\nabc\n", "ab\n", "c" * 8, "cc\n"]
    assert [ids.count(1) for ids in prepare(name, *WITH_TOKENIZER)] == [0, 0, 0, 1]
    assert IndexedDataset("out/tokens").document_indices.tolist() == [0, 4]


@pytest.mark.parametrize(("ends", "last"), [(1, [1]), ([0, 1], []), (9999, [])])
def test_the_only_end_of_generation_also_ends_documents(ends, last):
    Path("a.jsonl").write_text('{"text": "ab a"}')
    Path("tokenizer.json").write_bytes(TOKENIZER.read_bytes())
    Path("generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    assert prepare("a.jsonl", "--tokenizer-model=tokenizer.json") == [[8, 6, *last]]


def test_input_is_read_only_a_few_blocks_ahead():
    pieces = iter([Piece("a" * encoder.BLOCK_CHARACTERS, True)] * 100)
    next(encoder.encode_documents(pieces, ByteTokenizer(), workers=2))
    assert len(list(pieces)) > 90


def test_progress_follows_the_bytes_of_all_files():
    Path("a.txt").write_text("some text\n<|endoftext|>\n" * 10_000)
    seen = []
    list(documents.read_documents([Path("a.txt")] * 2, TextOptions(), seen.append))
    assert seen == sorted(seen) and seen[-1] == 480_000 and len(set(seen)) > 2


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"one\r\ntwo\r\ncaf\xe9\r\n", "a.txt, line 3: byte 0xe9 is not valid utf-8"),
        ("a.txt", b"line\r" * 5000 + b"\xff", "a.txt, line 5001: byte 0xff"),
        ("a.txt", b"cut \xe2\x82", "a.txt, line 1: byte 0xe2"),
        ("a.txt", TEXT.encode("utf-16"), "--encoding"),
        ("a.txt", "plain".encode("utf-16-le"), "a.txt, line 1: a NUL"),
        ("a.txt.gz", gzip.compress(b"text")[:-9], "a.txt.gz, line 1: it cannot be read"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b\n', "a.jsonl, line 3, column 10: not JSON"),
        ("a.json", b'[{"text": "a"}]', "a.json, line 1: found [{"),
        ("a.jsonl", b'{"body": "a"}', "a.jsonl, line 1: there is no 'text' among ['body']"),
        ("a.jsonl", b'{"text": 7}', "a.jsonl, line 1: 'text' is 7"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "a.jsonl, line 1: 'text' holds '\\ud83d'"),
        ("a.parquet", parquet(text=["a"] * 300 + [None]), "a.parquet, row 301: 'text' is None"),
        ("a.parquet", parquet(body=["a"]), "a.parquet: there is no 'text' among ['body']"),
        ("a.parquet", parquet(text=["a"])[:-5], "a.parquet, row 1: it cannot be read as Parquet"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_line_and_nothing_is_written(capsys, name, content, message):
    Path("good.txt").write_text("good")
    Path(name).write_bytes(content)
    assert run("good.txt", name) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert sorted(os.listdir()) == [name, "good.txt"]


@pytest.mark.parametrize(
    ("flags", "out", "message"),
    [
        ([], "out", "no input"),
        (["missing.txt"], "out", "missing.txt does not exist"),
        (["other"], "out", "other has no .txt"),
        (["blank.txt"], "out", "no text"),
        (["a.txt"], "other", "other already exists"),
        (["a.txt"], "a.txt", "a.txt already exists"),
        (["a.txt", "--workers", "0"], "out", "--workers is 0"),
        (["a.txt", "--encoding", "base64"], "out", "--encoding is 'base64'"),
        (["a.txt", "--eos-token", "</s>"], "out", "--tokenizer-model"),
        (["a.txt", "--tokenizer-model", "a.txt"], "out", "not a Hugging Face tokenizer"),
    ],
)
def test_a_bad_flag_is_one_line_and_changes_nothing(capsys, flags, out, message):
    Path("other").mkdir()
    before = {Path("a.txt"): "text", Path("blank.txt"): "\n", Path("other/notes.md"): "notes"}
    for path, text in before.items():
        path.write_text(text)
    assert run(*flags, out=out) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert {path: path.read_text() for path in Path().rglob("*") if path.name != "other"} == before


def test_the_command_imports_nothing_heavy_before_it_runs():
    heavy = "{'torch', 'numpy', 'pyarrow', 'tokenizers'}"
    code = (
        f"import sys, megatron_gdp.data.command, megatron_gdp.training.command; assert not {heavy} & {{*sys.modules}}"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=TOKENIZER.parents[2])
