"""The command itself, with HTTP in its own process."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import openai
import pytest

from megatron_gdp import SamplingParams
from megatron_gdp.models import save_checkpoint
from megatron_gdp.server.options import KEY_VARIABLE


def test_serve_answers_and_drains_on_sigterm(small_model, tokenizer, reference, tmp_path):
    save_checkpoint(small_model, tokenizer, tmp_path / "model")
    [wanted] = reference.generate(["ab"], SamplingParams(max_tokens=20, seed=1, ignore_eos=True))
    flags = ["--port=0", "--served-model-name=mine", "--max-requests=2", "--max-context=128", "--drafter=ngram"]
    with subprocess.Popen(
        [sys.executable, "-m", "megatron_gdp", "serve", str(tmp_path / "model"), *flags],
        cwd=Path(__file__).parents[3],
        env=os.environ | {KEY_VARIABLE: "opensesame"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            line = process.stdout.readline()
            assert line.startswith("Serving mine at http://127.0.0.1:"), process.stderr.read()
            client = openai.OpenAI(base_url=line.split()[-1], api_key="opensesame", max_retries=0)
            with pytest.raises(openai.AuthenticationError):
                client.with_options(api_key="wrong").models.list()
            options = {"max_tokens": 20, "seed": 1, "extra_body": {"ignore_eos": True}}
            stream = client.completions.create(model="mine", prompt="ab", stream=True, **options)
            process.send_signal(signal.SIGTERM)
            assert "".join(chunk.choices[0].text for chunk in stream) == wanted.text
            _, log = process.communicate(timeout=120)  # the pipes close when both processes have ended
        finally:
            process.kill()
    assert process.returncode == 0
    assert "completed: 1 + 20 tokens" in log and "Traceback" not in log and "opensesame" not in log
