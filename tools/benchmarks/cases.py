"""What is timed: each case's sizes, and the contenders at each size."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from .inputs import CONV, FFN, GATES, HIDDEN, INNER, PATTERN, VOCAB, Engine, G, H, Load
from .timing import ROUNDS

OURS, MEGATRON, FLASHINFER, FLA, CUBLAS = "ours", "megatron-core", "flashinfer", "flash-linear-attention", "cublas"
LENGTHS = {
    "1x8192": (8192,),
    "4x4096": (4096,) * 4,
    "16x2048": (2048,) * 16,
    "ragged 16384": (1531, 37, 4093, 611, 2750, 129, 903, 1999, 260, 3072, 14, 985),
}
GEMMS = {
    "in_proj": (INNER + CONV + GATES, HIDDEN),
    "out_proj": (HIDDEN, INNER),
    "fc1": (2 * FFN, HIDDEN),
    "fc2": (HIDDEN, FFN),
    "head": (VOCAB, HIDDEN),
}


@dataclass(frozen=True)
class Trial:
    """One contender at one size. Trials that need the same kernels share a process, which compiles them once."""

    case: str
    size: str
    contender: str
    process: str
    function: str  # module:name in this package
    arguments: tuple[Any, ...]
    tuned: bool = True  # whether the peer's autotuned kernels are on the timed path
    tolerance: float = 0.05  # of the relative distance from our output
    rounds: int = ROUNDS
    whole_model: bool = False
    transformer_engine: bool = False
    warm_arguments: tuple[Any, ...] = ()  # less work on the same kernels


def _steps() -> Iterator[Trial]:
    for name, tokens in (("decode", 1), ("verify", 4)):
        for requests in (1, 32, 256):
            where, size = (f"{name}-b{requests}", f"{requests}x{tokens}"), (requests, tokens)
            yield Trial(*where, OURS, f"our {name}", "ours:step", size)
            yield Trial(*where, MEGATRON, "megatron steps", "peer_megatron:step", size)
            # Either of Megatron's preparation kernels can feed it, and which is faster depends on the size.
            yield Trial(*where, FLASHINFER, "flashinfer steps", "peer_flashinfer:step", (*size, False))
            yield Trial(*where, f"{FLASHINFER} interleaved", "flashinfer steps", "peer_flashinfer:step", (*size, True))
            if tokens == 1:
                yield Trial(*where, FLA, "megatron steps", "peer_fla:decode", (requests,))


def _sequences() -> Iterator[Trial]:
    fla = {size: "fla dense" if len(set(lengths)) == 1 else "fla packed" for size, lengths in LENGTHS.items()}
    for size, lengths in LENGTHS.items():
        yield Trial("prefill", size, OURS, "our prefill", "ours:prefill", (lengths,))
        yield Trial("prefill", size, MEGATRON, "megatron prefill", "peer_megatron:prefill", (lengths,))
        yield Trial("prefill", size, FLASHINFER, "flashinfer prefill", "peer_flashinfer:prefill", (lengths,))
        yield Trial("prefill", size, FLA, fla[size], "peer_fla:prefill", (lengths,))
    for size, lengths in LENGTHS.items():
        yield Trial("train-core", size, OURS, "our training", "ours:train", (lengths,))
        yield Trial("train-core", size, FLA, fla[size], "peer_fla:train", (lengths,))
    for case, key_heads in (("train-op", H), ("train-op-grouped", G)):
        yield Trial(case, "4x4096", OURS, f"our {case}", "ours:train_op", (4, 4096, key_heads))
        yield Trial(case, "4x4096", FLA, "fla dense", "peer_fla:train_op", (4, 4096, key_heads))


def _gemms() -> Iterator[Trial]:
    small = [("gemm-small", "forward", rows) for rows in (1, 8, 32, 128)]
    large = [("gemm-large", product, 8192) for product in ("forward", "input gradient", "weight gradient")]
    for case, product, rows in small + large:
        for name, (n, k) in GEMMS.items():
            size, arguments = f"{name} {product} {rows}x{n}x{k}", (product, rows, n, k)
            yield Trial(case, size, OURS, f"our {case}", "gemm:ours", arguments)
            yield Trial(case, size, CUBLAS, "peer gemms", "gemm:cublas", arguments)
            if rows == 32:
                yield Trial(case, size, MEGATRON, "peer gemms", "gemm:megatron", arguments)


def _attention() -> Iterator[Trial]:
    whole = [(16, 1024), (4, 4096), (1, 32768)]
    sizes = [("prefill", *size) for size in whole]
    sizes += [("decode", requests, keys) for requests in (1, 32) for _, keys in whole]
    for work, sequences, keys in sizes + [("training", *size) for size in whole[:2]]:
        case, arguments = "attention-train" if work == "training" else "attention", (work, sequences, keys)
        size = f"{work} {sequences}x{keys}"
        yield Trial(case, size, OURS, "our attention", "attention:ours", arguments)
        for name, backend in {"sdpa cudnn": "CUDNN_ATTENTION", "sdpa flash": "FLASH_ATTENTION"}.items():
            yield Trial(case, size, name, "peer gemms", "attention:sdpa", (*arguments, backend))


def _served(case: str, size: str, engine: Engine, load: Load, ours: Engine | None = None) -> Iterator[Trial]:
    trial = partial(Trial, case, size, tuned=False, rounds=7, whole_model=True)
    ours = ours or engine
    yield trial(OURS, f"our {_name(ours)}", "engine:step", (ours, load))
    yield trial(MEGATRON, f"megatron {_name(engine)}", "peer_megatron_engine:step", (engine, load))


def _name(engine: Engine) -> str:
    return f"engine of {len(engine.pattern)} layers, {engine.slots} slots, {engine.drafts} drafts"


def _engines() -> Iterator[Trial]:
    for name, drafts in (("engine", 0), ("engine-mtp", 3)):
        for requests in (1, 32):
            # The peer's host does less with fewer slots.
            where = f"{name}-b{requests}", f"{requests}x{drafts + 1}"
            yield from _served(*where, Engine(max(requests, 4), drafts), Load(requests), Engine(32, drafts))


def _training() -> Iterator[Trial]:
    options = {"tolerance": 0.25, "rounds": 3, "whole_model": True, "transformer_engine": True}
    trial = partial(Trial, "train-step", "4x4096", arguments=(PATTERN,), warm_arguments=("M-*-",), **options)
    yield trial(OURS, "our trainer", "training:ours")
    yield trial(MEGATRON, "megatron trainer", "peer_megatron_training:step")


TRIALS = [*_steps(), *_sequences(), *_gemms(), *_attention(), *_engines(), *_training()]


def select(patterns: tuple[str, ...]) -> list[Trial]:
    """The trials of the cases that are named, or whose names begin with a pattern and a dash. None means all."""
    names, chosen = list(dict.fromkeys(trial.case for trial in TRIALS)), set()
    for pattern in patterns:
        matches = {name for name in names if f"{name}-".startswith(f"{pattern}-")}
        if not matches:
            raise ValueError(f"--cases {pattern!r} matches no case; the cases are {', '.join(names)}")
        chosen |= matches
    return [trial for trial in TRIALS if not patterns or trial.case in chosen]
