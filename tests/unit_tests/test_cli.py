import dataclasses
import io
import json
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from megatron_gdp import LLM, SamplingParams
from megatron_gdp.cli import main
from megatron_gdp.models import ByteTokenizer, HuggingFaceTokenizer, build_model, preset, save_checkpoint


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cli") / "model"
    save_checkpoint(build_model(preset("tiny")), ByteTokenizer(), folder)
    return str(folder)


def test_generate_prints_the_text_of_the_api(checkpoint, capsys):
    [wanted] = LLM(checkpoint, max_requests=1).generate("Hi", SamplingParams(max_tokens=9, temperature=0.8, seed=5))
    capsys.readouterr()
    assert main(["generate", checkpoint, "--prompt=Hi", "--max-tokens=9", "--seed=5", "--drafter=ngram"]) == 0
    printed = capsys.readouterr()
    assert printed.out == f"Hi{wanted.text}\n"
    assert printed.err.endswith("[9 tokens, length, seed 5]\n")


def test_prompts_from_files_give_what_each_gives_alone(checkpoint, tmp_path, capsys):
    def generate(*flags):
        assert main(["generate", checkpoint, "--max-tokens=3", "--seed=5", *flags]) == 0
        return capsys.readouterr().out

    (file := tmp_path / "prompts.txt").write_bytes("\ufeffHi\r\n\r\n né \r\n".encode())
    assert generate(f"--prompt-file={file}") == generate("--prompt=Hi\n\n né ")
    rows = [json.loads(line) for line in generate(f"--prompts={file}").splitlines()]
    assert [f"{row['prompt']}{row['text']}\n" for row in rows] == [generate("--prompt=Hi"), generate("--prompt= né ")]


def test_a_converted_model_chats_with_the_sampling_flags(tmp_path, capsys):
    template = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    definition = (Path(__file__).parents[1] / "fixtures/tokenizer.json").read_text()
    tokenizer = HuggingFaceTokenizer(definition, companions={"chat_template.jinja": template})
    model = build_model(dataclasses.replace(preset("tiny"), hybrid_layer_pattern="*-", vocab_size=265))
    save_checkpoint(model, tokenizer, tmp_path / "ours")
    assert main(["convert", str(tmp_path / "ours"), str(tmp_path / "export")]) == 0
    assert "Wrote the Hugging Face checkpoint" in capsys.readouterr().out
    options = {"max_tokens": 9, "seed": 5, "temperature": 0.5, "min_p": 0.3, "repetition_penalty": 1.5}
    messages = [{"role": "system", "content": "a"}, {"role": "user", "content": "b"}]
    [wanted] = LLM(model, tokenizer=tokenizer, max_requests=1).chat(messages, SamplingParams(**options))
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    assert main(["generate", str(tmp_path / "export"), "--system=a", "--prompt=b", *flags]) == 0
    assert capsys.readouterr().out == f"{wanted.text}\n"


def test_generate_replaces_what_the_terminal_cannot_show(checkpoint, monkeypatch):
    shown = io.BytesIO()
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(shown, "ascii"))
    assert main(["generate", checkpoint, "--prompt=café", "--max-tokens=2"]) == 0
    assert shown.getvalue().startswith(b"caf?")


def test_a_mistake_is_one_line(checkpoint, tmp_path, capsys):
    save_checkpoint(build_model(preset("tiny")), None, tmp_path / "ids")
    for arguments, message in [
        (["generate", str(tmp_path / "ids")], "has no tokenizer"),
        (["generate", str(tmp_path)], "is not a checkpoint"),
        (["generate", checkpoint, "--top-p=2"], "top_p is 2.0"),
        (["generate", checkpoint, "--prompt", ""], "is empty"),
        (["generate", checkpoint, "--chat"], "no chat template"),
        (["convert", checkpoint, str(tmp_path / "export")], "gdp_num_householder=2"),
        (["convert", checkpoint, str(tmp_path / "ids")], "already exists"),
        (["convert", str(tmp_path / "missing"), str(tmp_path / "export")], "does not exist"),
        (["determinism", "check", "--workers=0"], "--workers is 0"),
        (["generate", str(tmp_path / "missing")], "does not exist"),
        (["generate", checkpoint, "--drafter=mtp"], "mtp"),
        (["serve", str(tmp_path), "--port=0"], "is not a checkpoint"),
        (["serve", checkpoint, "--port=0", "--max-requests=0"], "max_requests is 0"),
        (["serve", checkpoint, "--port=70000"], "--port is 70000"),
        (["prepare-data", str(tmp_path / "missing.txt"), "--out", str(tmp_path / "data")], "missing.txt"),
        (["generate", checkpoint, "--prompts", str(tmp_path / "missing.txt")], "missing.txt is not a file"),
        (["generate", checkpoint, "--prompt=a", "--prompt-file=b"], "more than one of"),
        (["generate", checkpoint, "--prompts", ""], "--prompts is ''; expected a path"),
        (["prepare-data", "", "--out", str(tmp_path / "data")], "INPUT is ''; expected a path"),
        (["convert", checkpoint, f"{__file__}/export"], "test_cli.py is a file"),
        (["determinism", "diff", str(tmp_path)], "is not a checkpoint"),
        (["determinism", "merge", str(tmp_path / "missing.json")], "missing.json"),
        ([], "Expected one of the commands generate, serve"),
        (["determinism", "other"], "Expected one of the commands check, record"),
        (["determinism", "check", "--worker=1"], "did you mean --workers?"),
        (["generate", checkpoint, "--seed", "x", "--chat"], "--seed is 'x'; expected an integer (see"),
        (["generate", checkpoint, "--seed"], "--seed needs an integer"),
        (["generate", checkpoint, "--prompt", "two", "words"], "'words' belongs to no flag"),
        (["generate", "--other", checkpoint], "an unknown flag"),
        (["generate"], "MODEL"),
        (["generate", checkpoint, "--drafter=other"], "'other'"),
        (["serve", checkpoint, "--port=a"], "--port"),
        (["serve", checkpoint, "--apikey", "sesame"], "options: --apikey; did you mean --api-key? (see --help)"),
        (["determinism", "check", "--other=1"], "options: --other (see --help)"),
    ]:
        assert main(arguments) == 2
        printed = capsys.readouterr()
        assert printed.out == "" and message in printed.err and printed.err.count("\n") == 1
    assert [path.name for path in tmp_path.iterdir()] == ["ids"]


def test_a_port_in_use_is_named_before_the_model_is_opened(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert main(["serve", "missing", f"--port={port}"]) == 2
    assert capsys.readouterr().err.endswith(f"--port {port}: Address already in use\n")


def test_help_imports_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "megatron_gdp", "--help"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=True)
    assert "generate" in done.stdout and "determinism" in done.stdout
    assert not {"torch", "megatron", "fastapi", "uvicorn"} & {
        line.split("|")[-1].strip() for line in done.stderr.splitlines()
    }


def test_importing_megatron_through_the_package_is_quiet():
    script = "import megatron_gdp.specs, megatron_gdp.training.run; from megatron_gdp import LLM"
    done = subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert not re.search("Apex are not installed|MimoModelConfig|No CUDA runtime", done.stderr)
