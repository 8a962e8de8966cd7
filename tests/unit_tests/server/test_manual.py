import re
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).parents[3]
CLIENT, SERVER = re.findall(r"```python\n(.*?)```", (ROOT / "docs/server.md").read_text("utf-8"), re.DOTALL)


def test_the_client_snippet(served, capsys):
    exec(CLIENT.replace("http://127.0.0.1:8000", served.server.url).replace("smol", "tiny"), {})
    assert "[None, -" in capsys.readouterr().out


def test_the_server_snippet(frontend_in_a_thread, capsys):
    exec(SERVER, {})
    assert capsys.readouterr().out.startswith("http://127.0.0.1:")


def test_the_throughput_tool(frontend_in_a_thread, capsys):
    import serve_throughput

    with mock.patch.object(serve_throughput, "TARGET", 0):
        assert serve_throughput.main("tiny", requests=(2,), prompt_tokens=2, tokens=2, rounds=1) == 0
    assert re.findall(r"(streamed|whole) .* same", capsys.readouterr().out) == ["streamed", "whole"]
