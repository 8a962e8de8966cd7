"""Two more groups of cases: the stages of a decode step, and inputs that nothing was tuned for."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

from . import contenders, floors
from .entry import CUBLAS, FLA, FLASHINFER, MEGATRON, OURS, Trial
from .sizes import HIDDEN, Engine, Load, Pack, Shape, Step

SHAPES = {"G=H": Shape(G=32), "Qwen3.5": Shape(G=16, V=128, M=1), "M=2": Shape(M=2), "M=4": Shape(M=4)}
PACKS = {
    "512 of 1 to 64": tuple(1 + index * 37 % 64 for index in range(512)),
    "16000 among 96 of 1 to 7": (*(1 + index % 7 for index in range(96)), 16000),
    "1x65536": (65536,),
}
GEMMS = [(5, 2560, 6912), (40, 7168, 2048), (200, 5120, 5120), (640, 2560, 6912), (3000, 3584, 3584)]
STEPS = {"decode": 1, "verify": 4}


def _stages() -> Iterator[Trial]:
    sizes = list(itertools.product(STEPS.values(), (1, 8, 32)))
    for scope, (tokens, requests) in itertools.product(("recurrence", "mixer"), sizes):
        work = Step(requests, tokens, scope=scope)
        yield from contenders.step(scope, f"{requests}x{tokens}", work, f"our {scope}", "peer stages")
    for tokens, requests in sizes:
        engine = Engine(32, tokens - 1, "M-M-M-", graphs=-1)
        yield from contenders.served("three-layers", f"{requests}x{tokens}", Load(requests), engine, engine)


def _wide_steps() -> Iterator[Trial]:
    for kind, tokens in STEPS.items():
        for name, shape in SHAPES.items():
            size, work = f"32x{tokens}, {name}", Step(32, tokens, shape)
            yield from contenders.step(f"wide-{kind}", size, work, f"our {name}", f"peer {name}")
        for requests in (3, 100, 1000):
            size, work = f"{requests}x{tokens}", Step(requests, tokens)
            yield from contenders.step(f"wide-{kind}", size, work, "our batches", "peer stages")


def _wide_sequences() -> Iterator[Trial]:
    """Only peers that can be the fastest compete, since each costs a minute of compiling."""
    for name, shape in SHAPES.items():
        size, pack, process = f"4x4096, {name}", Pack((4096,) * 4, shape), f"peer {name}"
        peers = {FLASHINFER if shape.V == 64 else FLA: process}
        yield from contenders.prefill("wide-prefill", size, pack, f"our {name}", peers)
        yield from contenders.train("wide-train", size, pack, f"our training {name}", process)
    for size, lengths in PACKS.items():
        peers = dict.fromkeys((FLASHINFER, FLA), "peer packs")
        yield from contenders.prefill("wide-prefill", size, Pack(lengths), "our packs", peers)
        yield from contenders.train("wide-train", size, Pack(lengths), "our packs", "peer packs")


def _wide_gemms() -> Iterator[Trial]:
    for rows, n, k in GEMMS:
        trial = partial(
            Trial, "wide-gemm", f"{rows}x{n}x{k}", arguments=("forward", rows, n, k), floor=floors.gemm(rows, n, k)
        )
        yield trial(OURS, "our gemms", "gemm:ours")
        yield trial(CUBLAS, "peer gemms", "gemm:cublas")


def _without_graphs() -> Iterator[Trial]:
    case = "wide-eager"
    for tokens in STEPS.values():
        work = Step(32, tokens, graph=False)
        yield from contenders.step(case, f"mixer core 32x{tokens}", work, "our batches", "peer stages")
    trial = partial(Trial, case, "gated_delta_product 1x512", arguments=(512,))
    yield trial(OURS, "our packs", "ours:eager_op")
    yield trial(FLA, "peer packs", "peer_fla:eager_op")
    trial = partial(Trial, case, f"matmul 32x{HIDDEN}x{HIDDEN}", arguments=("forward", 32, HIDDEN, HIDDEN, False))
    yield trial(OURS, "our batches", "gemm:ours")
    yield trial(CUBLAS, "peer stages", "gemm:cublas")


def _wide_engines() -> Iterator[Trial]:
    large = Engine(100, graphs=8, prefill_graphs=True, step_tokens=2048, context=2304)
    served = partial(contenders.served, "wide-engine")
    yield from served("3 requests", Load(3), large, Engine(4))
    yield from served("100 requests", Load(100, 16), large, large)
    yield from served("32 requests, top-p 0.9 with logprobs", Load(32, top_p=0.9), large, Engine(32))
    yield from served("32 requests and a new prompt of 400", Load(32, 16, joining=400), large, large)
    for tokens in (128, 2048):
        yield from contenders.served("wide-first-token", f"1x{tokens}", Load(1, tokens), large, large, "first_token")


def _start_up() -> Iterator[Trial]:
    for state, (contender, module) in itertools.product(
        ("cold", "warm"), ((OURS, "engine"), (MEGATRON, "peer_megatron_engine"))
    ):
        where = "wide-start-up", f"{state} compile cache", contender, f"{contender}: start-up"
        yield Trial(*where, "startup:first_token", (module, state), group="wide", rounds=1)


def _group(name: str, trials: Iterable[Trial]) -> Iterator[Trial]:
    """These get fewer rounds than the core cases."""
    return (replace(trial, group=name, rounds=trial.rounds // 2 + 1) for trial in trials)


TRIALS = [
    *_start_up(),  # the longest warm-up begins first
    *_group("stages", _stages()),
    *_group("wide", [*_wide_steps(), *_wide_sequences(), *_wide_gemms(), *_without_graphs(), *_wide_engines()]),
]
