"""Recording, merging and verifying, on a user's manifest."""

import os
import platform
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

from megatron_gdp.determinism import check, evidence, manifest
from megatron_gdp.determinism.command import Check, Merge, Record, Verify
from megatron_gdp.determinism.source import cases_hash, source_hash

WRONG_REFERENCE = ("(x + 1) * 2", "(x + 2) * 2")


def hashes(path):
    entry = manifest.entries(path)["scale"]
    return source_hash(entry), cases_hash(entry)


@pytest.mark.parametrize(
    "edit",
    [
        ("* 2.0)", "* 3.0)"),
        ("x + OFFSET", "OFFSET + x"),
        ("tl.constexpr(1.0)", "tl.constexpr(1.5)"),
        ("Tile(2)", "Tile(4)"),
        ("self.warps}", "2 * self.warps}"),
        ("(1,)", "(2,)"),
        ("@triton.jit\ndef scale_kernel", '@triton.jit(do_not_specialize=["x"])\ndef scale_kernel'),
        WRONG_REFERENCE,
    ],
    ids=["kernel", "device function", "constant", "table", "method", "launcher", "decorator", "reference"],
)
def test_the_source_hash_covers(user_manifest, edit):
    (source, cases), (edited_source, edited_cases) = hashes(user_manifest()), hashes(user_manifest(edit))
    assert source != edited_source and cases == edited_cases


def test_the_source_hash_ignores_what_cannot_change_a_bit(user_manifest):
    edited = user_manifest(
        ("import torch\n", "import torch\n\n\ndef unrelated():\n    pass\n"),
        ("Shift, then double.", "Other words."),
        ("    return x + OFFSET", '    """New."""\n    return (x +  # a comment\n        OFFSET)'),
        ("UNUSED = 1", "UNUSED = 2"),
        ("return 1\n", "return 2\n"),
    )
    assert hashes(edited) == hashes(user_manifest())


def test_the_hashes_are_the_same_in_another_process_and_triton_mode():
    script = (
        "from megatron_gdp.determinism import manifest, source\n"
        "for entry in manifest.entries().values():\n"
        "    if entry.kind == 'kernel': print(source.source_hash(entry), source.cases_hash(entry))"
    )
    environment = os.environ | {"TRITON_INTERPRET": str(int(torch.cuda.is_available()))}
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, cwd=Path(__file__).parents[3])
    kernels = [entry for entry in manifest.entries().values() if entry.kind == "kernel"]
    assert printed.decode().split() == [each(entry) for entry in kernels for each in (source_hash, cases_hash)]
    # Some entries only give another's code other cases.
    code = {(*map(id, one.kernels), one.run, one.reference) for one in kernels}  # a Gluon kernel may not be hashable
    assert len(set(map(source_hash, kernels))) == len(code)


def test_evidence_grows_check_by_check_and_goes_stale(user_manifest, machine, capsys):
    def verify(source, **options):
        capsys.readouterr()
        return Verify(source, path, **options).run(), capsys.readouterr().out

    source = user_manifest()
    path = manifest.evidence_path(source)
    status, printed = verify(source)
    assert status == 1 and "NO EVIDENCE (1): scale" in printed and "There is no evidence" in printed

    assert Record(source, only=("scale/first",)).run() == 0
    assert "NOT RECORDED" in capsys.readouterr().out and not path.exists()

    assert Record(source, checks=("reference",)).run() == 0
    status, printed = verify(source)
    assert status == 3 and "passed reference but not run: poison, load, graph, processes" in printed
    assert verify(source, checks=("reference",))[0] == 0

    assert Record(source, checks=("poison", "load", "graph", "processes")).run() == 0
    assert verify(source)[0] == 0
    assert str(path.parent) not in path.read_text() and f"{platform.node()}," not in path.read_text()

    for edit, reason in [(("x + OFFSET", "OFFSET + x"), "its code"), (("torch.ones", "torch.zeros"), "its cases")]:
        status, printed = verify(user_manifest(edit))
        assert status == 1 and f"STALE, {reason}" in printed


def test_a_record_that_was_cut_short_is_finished_by_the_next(user_manifest, machine, monkeypatch, capsys):
    source, run_jobs = user_manifest(), check.run_jobs

    def until_the_second_processes(work, jobs, *_, **__):
        yield from run_jobs(work, [job for job in jobs if not job.again])
        signal.raise_signal(signal.SIGTERM)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(check, "run_jobs", until_the_second_processes)
        Record(source).run()
    assert Verify(source).run() == 3 and "but not run: processes" in capsys.readouterr().out
    assert Record(source, missing=True).run() == 0 and "2 checks passed" in capsys.readouterr().out
    assert Verify(source).run() == 0
    assert Record(source, missing=True).run() == 0 and "already holds" in capsys.readouterr().out
    machine["gpu"] = "another"
    assert Record(source, missing=True).run() == 0 and "10 checks passed" in capsys.readouterr().out


def test_a_failure_is_recorded_as_one(user_manifest, machine, capsys):
    source = user_manifest(WRONG_REFERENCE)
    assert Record(source).run() == 1
    assert Verify(source).run() == 1 and "FAILED reference when recorded" in capsys.readouterr().out


def test_merging_adds_checks_only_for_the_same_code_and_machine(user_manifest, machine, tmp_path):
    source, files = user_manifest(), [tmp_path / name for name in "abc"]
    Record(source, files[0], checks=("reference",)).run()
    Record(source, files[1], checks=("poison",)).run()
    machine["gpu"] = "another"
    Record(source, files[2], checks=("processes",)).run()
    for added, passed in [(files[:1], ["reference"]), (files[1:2], ["poison", "reference"]), (files, ["processes"])]:
        assert Merge(source, files=tuple(added)).run() == 0
        assert evidence.read(manifest.evidence_path(source))["scale"].passed == passed


def test_comparing_with_the_record(user_manifest, machine, capsys):
    source = user_manifest()
    path, compare = manifest.evidence_path(source), Check(source, checks=("recorded",)).run
    assert compare() == 3 and "there is no evidence to compare with" in capsys.readouterr().out
    Record(source, checks=("reference",)).run()
    assert compare() == 0
    assert Check(user_manifest(WRONG_REFERENCE), path, checks=("recorded",)).run() == 3
    assert "the evidence is stale" in capsys.readouterr().out
    text, (inputs, results) = path.read_text(), evidence.read(path)["scale"].results["first"].split()
    for old, status, message in [(inputs, 3, "draws other inputs"), (results, 1, "but to 0 on a stand-in")]:
        path.write_text(text.replace(old, "0"))
        assert compare() == status and message in capsys.readouterr().out


def test_without_a_gpu_the_reference_reproduces_portable_cases(user_manifest, machine, monkeypatch, capsys):
    source = user_manifest()
    Record(source, checks=("reference",)).run()
    monkeypatch.setattr(evidence, "this_machine", lambda: None)
    path, compare = manifest.evidence_path(source), Check(source, checks=("recorded",)).run
    assert compare() == 0 and "1 checks passed and 0 failed without a GPU" in capsys.readouterr().out
    path.write_text(path.read_text().replace(evidence.read(path)["scale"].results["first"].split()[1], "0"))
    assert compare() == 1
    assert Record(source).run() == 2 and "there is no GPU" in capsys.readouterr().err


@pytest.mark.parametrize("text", ["", "[]", '{"format": 2}', '{"format": 1, "entries": {"scale": {"source": 1}}}'])
def test_a_file_that_is_no_evidence_is_left_alone(user_manifest, machine, tmp_path, capsys, text):
    (path := tmp_path / "other.json").write_text(text)
    for command in (Verify, Record, partial(Merge, files=(path,))):
        assert command(user_manifest(), path).run() == 2
        assert "is not evidence" in capsys.readouterr().err and path.read_text() == text
