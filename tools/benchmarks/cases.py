"""The core cases, which have targets, and choosing among all cases."""

from collections.abc import Iterator
from functools import partial

from . import contenders, floors, more_cases
from .entry import CUBLAS, FLA, FLASHINFER, MEGATRON, OURS, Trial
from .sizes import FFN, HIDDEN, PATTERN, VOCAB, Engine, Load, Pack, Shape, Step

LENGTHS = {
    "1x8192": (8192,),
    "4x4096": (4096,) * 4,
    "16x2048": (2048,) * 16,
    "ragged 16384": (1531, 37, 4093, 611, 2750, 129, 903, 1999, 260, 3072, 14, 985),
}
GEMMS = {
    "in_proj": (sum(Shape().widths), HIDDEN),
    "out_proj": (HIDDEN, Shape().widths[0]),
    "fc1": (2 * FFN, HIDDEN),
    "fc2": (HIDDEN, FFN),
    "head": (VOCAB, HIDDEN),
}
CEILINGS = [
    Trial("ceilings", "copy", "torch", "peer gemms", "floors:copy", (), floors.Floor(2 * floors.COPIED_BYTES)),
    Trial("ceilings", "product", CUBLAS, "peer gemms", "floors:product", (), floors.gemm(*floors.PRODUCT)),
]


def _steps() -> Iterator[Trial]:
    for name, tokens in (("decode", 1), ("verify", 4)):
        for requests in (1, 32, 256):
            where = f"{name}-b{requests}", f"{requests}x{tokens}"
            yield from contenders.step(*where, Step(requests, tokens), f"our {name}", f"peer {name}")


def _sequences() -> Iterator[Trial]:
    fla = {size: "fla dense" if len(set(lengths)) == 1 else "fla packed" for size, lengths in LENGTHS.items()}
    for size, lengths in LENGTHS.items():
        peers = {MEGATRON: "megatron prefill", FLASHINFER: "flashinfer prefill", FLA: fla[size]}
        yield from contenders.prefill("prefill", size, Pack(lengths), "our prefill", peers)
    for size, lengths in LENGTHS.items():
        yield from contenders.train("train-core", size, Pack(lengths), "our training", fla[size])
    for case, key_heads in (("train-op", Shape().H), ("train-op-grouped", Shape().G)):
        yield Trial(case, "4x4096", OURS, "our op", "ours:train_op", (4, 4096, key_heads))
        yield Trial(case, "4x4096", FLA, "fla dense", "peer_fla:train_op", (4, 4096, key_heads))


def _gemms() -> Iterator[Trial]:
    small = [("gemm-small", "forward", rows) for rows in (1, 8, 32, 128)]
    large = [("gemm-large", product, 8192) for product in ("forward", "input gradient", "weight gradient")]
    for case, product, rows in small + large:
        for name, (n, k) in GEMMS.items():
            size, arguments = f"{name} {product} {rows}x{n}x{k}", (product, rows, n, k)
            trial = partial(Trial, case, size, arguments=arguments, floor=floors.gemm(rows, n, k))
            yield trial(OURS, "our gemms", "gemm:ours")
            yield trial(CUBLAS, "peer gemms", "gemm:cublas")
            if rows == 32:
                yield trial(MEGATRON, "peer gemms", "gemm:megatron")


def _attention() -> Iterator[Trial]:
    whole = [(16, 1024), (4, 4096), (1, 32768)]
    sizes = [("prefill", *size) for size in whole]
    sizes += [("decode", requests, keys) for requests in (1, 32) for _, keys in whole]
    for work, sequences, keys in sizes + [("training", *size) for size in whole[:2]]:
        case, arguments = "attention-train" if work == "training" else "attention", (work, sequences, keys)
        trial = partial(Trial, case, f"{work} {sequences}x{keys}", floor=floors.attention(*arguments))
        yield trial(OURS, "our attention", "attention:ours", arguments)
        for name, backend in {"sdpa cudnn": "CUDNN_ATTENTION", "sdpa flash": "FLASH_ATTENTION"}.items():
            yield trial(name, "peer gemms", "attention:sdpa", (*arguments, backend))


def _engines() -> Iterator[Trial]:
    for name, drafts in (("engine", 0), ("engine-mtp", 3)):
        for requests in (1, 32):
            engines = Engine(32, drafts), Engine(max(requests, 4), drafts)  # the peer's host does less for fewer slots
            yield from contenders.served(f"{name}-b{requests}", f"{requests}x{drafts + 1}", Load(requests), *engines)


def _training() -> Iterator[Trial]:
    trial = partial(
        Trial, "train-step", "4x4096", arguments=(PATTERN,), floor=floors.train_step(PATTERN, 4, 4096),
        tolerance=0.25, rounds=3, gib=100, whole_model=True, transformer_engine=True, warm_arguments=("M-*-",),
    )  # fmt: skip
    yield trial(OURS, "our trainer", "training:ours")
    yield trial(MEGATRON, "megatron trainer", "peer_megatron_training:step")


# The training step needs the most memory, so it waits until the other core cases' processes have ended.
TRIALS = [*_steps(), *_sequences(), *_gemms(), *_attention(), *_engines(), *_training(), *more_cases.TRIALS]


def select(patterns: tuple[str, ...]) -> list[Trial]:
    """The trials of the groups and cases that are named, or of cases that begin with a name and a dash. None is all."""

    def matches(trial: Trial, pattern: str) -> bool:
        return trial.group == pattern or f"{trial.case}-".startswith(f"{pattern}-")

    for pattern in patterns:
        if not any(matches(trial, pattern) for trial in TRIALS):
            names = dict.fromkeys([*(trial.group for trial in TRIALS), *(trial.case for trial in TRIALS)])
            raise ValueError(f"--cases {pattern!r} matches no case; the groups and cases are {', '.join(names)}")
    return [trial for trial in TRIALS if not patterns or any(matches(trial, pattern) for pattern in patterns)]
