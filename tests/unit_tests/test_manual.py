"""The README and docs/ as a reader follows them. server/test_manual.py has the snippets that need a server."""

import contextlib
import dataclasses
import gzip
import itertools
import re
import shlex
import shutil
from pathlib import Path
from unittest import mock

import pytest

from megatron_gdp import cli
from megatron_gdp.determinism.check import select
from megatron_gdp.determinism.command import Determinism
from megatron_gdp.models import ByteTokenizer, HuggingFaceTokenizer, build_model, preset, save_checkpoint
from megatron_gdp.models.checkpoint import save_huggingface
from megatron_gdp.training import command as training

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in (ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md")))}
BLOCK = re.compile(r"```(\w+)\n(.*?)```|(?<=\n\n)((?: {4}[^\n]*\n)+)", re.DOTALL)
# Snippets that need a GPU, several ranks, a server or a module of the reader's own.
NOT_HERE = re.compile("transformer_engine|# torchrun|import OpenAI|import Server|my_ops")
SHORT_RUN = ["--steps=1", "--seq-length=16", "--micro-batch-size=1", "--eval-iters=1"]


@pytest.fixture(scope="module")
def readers_files(tmp_path_factory):
    """What the pages take for granted. A small Llama stands in for the hub's model and for Megatron-LM's."""
    folder, text = tmp_path_factory.mktemp("reader"), "ab c " * 200
    texts = {"book.txt": text, "books/a.txt": text, "chapter.txt": "ab", "notes.jsonl": f'{{"text": "{text}"}}'}
    for name, content in (texts | {"questions.jsonl": '{"question": "a"}'}).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content)
    (folder / "web.jsonl.gz").write_bytes(gzip.compress(b'{"text": "a b"}'))
    template = {"chat_template.jinja": "{{ messages[0].content }}"}
    tokenizer = HuggingFaceTokenizer((ROOT / "tests/fixtures/tokenizer.json").read_text(), companions=template)
    llama = build_model(dataclasses.replace(preset("tiny"), hybrid_layer_pattern="*-", vocab_size=265))
    for name in ("HuggingFaceTB/SmolLM2-135M-Instruct", "runs/megatron"):
        save_huggingface(llama, tokenizer, folder / name)
    model = build_model(dataclasses.replace(preset("tiny"), hybrid_layer_pattern="M-"))
    save_checkpoint(model, ByteTokenizer(), folder / "runs/demo")
    return folder


def train(flags, ranks):
    arguments = training.parse(flags)
    arguments.schedule(ranks)
    if ranks == 1:
        shutil.rmtree(arguments.out, ignore_errors=True)  # a page may offer several ways to make one run
        assert training.main([*flags, *SHORT_RUN]) == 0


def megatron_gdp(words):
    """Serving and the checks of kernels have tests of their own, so those commands are only parsed."""
    with contextlib.ExitStack() as stack:
        if words[0] in ("serve", "determinism") and words[1] != "diff":
            run = stack.enter_context(mock.patch.object(cli.COMMANDS[words[0]], "run", autospec=True, return_value=0))
            stack.callback(lambda: check_selection(*run.call_args.args))
        assert cli.main([*words, *["--max-tokens=2"] * (words[0] == "generate")]) == 0


def check_selection(command):
    if isinstance(command, Determinism) and getattr(command.command, "only", ()):
        assert select(None, command.command.only)


def script(path, flags):
    """Examples and tools have tests of their own at small sizes, so here they only have to know their flags."""
    source = (ROOT / path).read_text("utf-8")
    assert [flag for flag in flags if flag.startswith("--") and flag[2:].replace("-", "_") not in source] == []


def follow(line):
    match list(itertools.takewhile(">".__ne__, shlex.split(line, comments=True))):
        case ["torchrun", "--nproc-per-node", ranks, "-m", "megatron_gdp.training", *flags]:
            train(flags, int(ranks))
        case ["megatron-gdp", *words]:
            megatron_gdp(words)
        case ["python", path, *flags] if path.endswith(".py"):
            script(path, flags)


@pytest.mark.parametrize("page", PAGES)
def test_commands_and_snippets_run_in_their_order(page, readers_files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(readers_files, tmp_path / "work"))
    text, names = PAGES[page].read_text("utf-8"), {}
    if "--out runs/book" not in text:
        shutil.copytree("runs/demo", "runs/book")
    for language, code, indented in BLOCK.findall(text):
        if language == "python" and not NOT_HERE.search(code):
            exec(code, names)
        elif language == "yaml":
            Path("run.yaml").write_text(code)
        elif language == "sh" or indented:
            for line in re.findall(
                r"(?m)^ *(?:torchrun|megatron-gdp|python) .*", (code or indented).replace("\\\n", "")
            ):
                follow(line)


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text("utf-8"))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    broken = []
    for page in PAGES.values():
        for file, anchor in re.findall(r"\]\((?!http)([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert broken == []
    assert [name for name in list(PAGES)[1:] if f"{name})" not in PAGES["README.md"].read_text("utf-8")] == []


def test_the_architecture_page_names_files_that_exist():
    package, named = (
        ROOT / "megatron_gdp",
        re.findall(r"`([\w/]+(?:\.py|/))`", PAGES["architecture.md"].read_text("utf-8")),
    )
    folders = [ROOT, package, package / "inference", package / "training"]
    assert len(named) > 40 and [name for name in named if not any((one / name).exists() for one in folders)] == []
