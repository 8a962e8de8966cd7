"""Whole models along every path, and the library calls that they make. Megatron is imported only when one runs."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..entry import Case, Entry

BYTES = 256
# Name, preset, changes to its ModelConfig, and whether it needs a GPU. Each goes along every path.
MODELS: list[tuple[str, str, dict[str, Any], bool]] = [
    ("tiny", "tiny", {}, False),
    ("mhc", "tiny-mhc", {}, False),
    ("800m layers", "800m", {"hybrid_layer_pattern": "M-*-", "vocab_size": BYTES}, True),
]
# By name, the options for LLM, and the head that the model needs for them. Random heads draft badly, and an adaptive
# budget would soon stop verifying them, so only one has it.
DRAFTERS: dict[str, tuple[dict[str, Any], str | None]] = {
    "ngram": ({"drafter": "ngram"}, None),
    "scripted": ({"drafter": "scripted"}, None),
    "mtp": ({"drafter": "mtp", "adaptive_drafts": True}, "mtp"),
    "eagle": ({"drafter": "eagle"}, "eagle"),
    "eagle_tree": ({"drafter": "eagle", "draft_topk": 2}, "eagle"),
    "dspark": ({"drafter": "dspark"}, "dspark"),
}


def _late(name: str, *arguments: Any, **options: Any) -> Any:
    return getattr(importlib.import_module("..whole_models", __package__), name)(*arguments, **options)


def _model_and_prompts(preset: str, changes: dict[str, Any], head: str | None, device: torch.device) -> tuple[Any, ...]:
    """The first prompt holds every token, so that an n-gram drafter always finds a match."""
    prompts = [torch.randperm(BYTES), *(torch.randint(BYTES, (length,)) for length in (2, 63, 21))]
    return _late("random_model", preset, changes, head), [prompt.tolist() for prompt in prompts]


def _text(model: str, device: torch.device) -> tuple[Any, ...]:
    flags = f"{model} --steps 3 --seq-length 96 --micro-batch-size 2 --global-batch-size 4 --split 100,0"
    return torch.randint(ord("a"), ord("z") + 1, (4096,)), flags.split()


def _repeated_tokens(rows: int, width: int, vocab_size: int, device: torch.device) -> tuple[Any, ...]:
    """A few tokens take most of the rows, as in text, so that many gradients meet in one place."""
    tokens = (torch.rand(rows, device=device) ** 8 * (vocab_size - 1)).long()
    return torch.randn(vocab_size, width, device=device), tokens, torch.randn(rows, width, device=device)


def _add_embedding_rows(total: Tensor, tokens: Tensor, rows: Tensor) -> None:
    from ...layers.embedding import _add_rows

    _add_rows(total, tokens, rows)


def _branches(lines: int, length: int, width: int, device: torch.device) -> tuple[Any, ...]:
    """Queries, the line's keys and values, the branches' own, the result's gradient, and the mask."""
    queries, line, own = (lines, 2, length, 4, width), (lines, 2, length, width), (lines, 2, length, 3, width)
    tensors = [torch.randn(shape, device=device) for shape in (queries, line, line, own, own, queries)]
    return *tensors, torch.ones(lines, length, length, dtype=torch.bool, device=device).triu()


def _attend_branches(*tensors: Tensor) -> tuple[Tensor, ...]:
    from ...layers.drafts.branches import _attend

    *inputs, out_grad, hidden = tensors
    q, keys, values, own_keys, own_values = inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    out = _attend(q, keys, values, own_keys, own_values, hidden)
    return out, *torch.autograd.grad(out, inputs, out_grad)


def _paths(name: str, run: Callable[..., Any], reference: str, head: str | None = None) -> Entry:
    cases = [
        Case(case, partial(_model_and_prompts, preset, changes, head), gpu_only)
        for case, preset, changes, gpu_only in MODELS
    ]
    return Entry(f"model.{name}", [], run, partial(_late, reference), cases, kind="model")


ENTRIES = [
    _paths("training_forward", partial(_late, "packed_with_gradients"), "scored_alone"),
    _paths("prefill", partial(_late, "prefilled_in_pieces"), "packed_with_gradients"),
    _paths("decode", partial(_late, "decoded", drafter=None), "decoded_alone_and_scored"),
    *(
        _paths(f"drafter.{name}", partial(_late, "decoded", **options), "decoded_alone_and_scored", head)
        for name, (options, head) in DRAFTERS.items()
    ),
    Entry(
        "model.training_runs",
        [],
        partial(_late, "trained"),
        partial(_late, "trained"),
        [
            Case("plain", partial(_text, "--preset tiny")),
            Case("mhc with mtp", partial(_text, "--preset tiny-mhc --mtp-num-layers 1"), gpu_only=True),
        ],
        kind="model",
        covers=["megatron_gdp.training.trainer.Trainer.__init__"],  # Megatron's optimizer
    ),
    Entry(
        "library.embedding_gradient",
        [],
        _add_embedding_rows,
        _add_embedding_rows,
        [
            Case("small", partial(_repeated_tokens, 3000, 24, 50)),
            Case("800m", partial(_repeated_tokens, 16384, 1024, 131072), gpu_only=True),
        ],
        capturable=False,
        kind="library",
        covers=["megatron_gdp.layers.embedding._add_rows"],
    ),
    Entry(
        "library.draft_attention",
        [],
        _attend_branches,
        _attend_branches,
        [Case("small", partial(_branches, 2, 50, 32)), Case("long", partial(_branches, 2, 2048, 64), gpu_only=True)],
        capturable=False,
        kind="library",
        covers=["megatron_gdp.layers.drafts.branches._attend"],
    ),
]
