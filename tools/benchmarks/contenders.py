"""Who competes at one size of each kind of work. Ours comes first."""

from collections.abc import Iterator
from functools import partial

from . import floors
from .entry import FLA, FLASHINFER, MEGATRON, OURS, Trial
from .sizes import Engine, Load, Pack, Shape, Step


def _flashinfer_takes(shape: Shape) -> bool:
    return (shape.K, shape.V) == (128, 64)


def step(case: str, size: str, work: Step, ours: str, peers: str) -> Iterator[Trial]:
    """`ours` and `peers` name the processes."""
    trial = partial(Trial, case, size, floor=floors.step(work))
    yield trial(OURS, ours, "ours:step", (work,))
    yield trial(MEGATRON, peers, "peer_megatron:step", (work,))
    if _flashinfer_takes(work.shape):
        # Either of Megatron's preparation kernels can feed it, and which is faster depends on the size.
        yield trial(FLASHINFER, peers, "peer_flashinfer:step", (work, False))
        yield trial(f"{FLASHINFER} interleaved", peers, "peer_flashinfer:step", (work, True))
    if work.tokens == 1:
        yield trial(FLA, peers, "peer_fla:decode", (work,))


def prefill(case: str, size: str, pack: Pack, ours: str, peers: dict[str, str]) -> Iterator[Trial]:
    """`peers` names the process of each peer that competes."""
    trial = partial(Trial, case, size, arguments=(pack,), floor=floors.prefill(pack))
    yield trial(OURS, ours, "ours:prefill")
    modules = {MEGATRON: "peer_megatron", FLASHINFER: "peer_flashinfer", FLA: "peer_fla"}
    yield from (trial(peer, process, f"{modules[peer]}:prefill") for peer, process in peers.items())


def train(case: str, size: str, pack: Pack, ours: str, peer: str) -> Iterator[Trial]:
    trial = partial(Trial, case, size, arguments=(pack,), floor=floors.train(pack))
    yield trial(OURS, ours, "ours:train")
    yield trial(FLA, peer, "peer_fla:train")


def served(case: str, size: str, load: Load, ours: Engine, peer: Engine, measure: str = "step") -> Iterator[Trial]:
    """Each engine has a process of its own. The peer tunes only its prefill, and only once, on a busy GPU."""
    floor = floors.engine_step(ours, load) if measure == "step" else None
    trial = partial(Trial, case, size, floor=floor, candidates=1, rounds=7, whole_model=True)
    for contender, module, engine in ((OURS, "engine", ours), (MEGATRON, "peer_megatron_engine", peer)):
        process = f"{contender}: engine of {len(engine.pattern)} layers, {engine.slots} slots, {engine.drafts} drafts"
        yield trial(contender, process, f"{module}:{measure}", (engine, load))
