"""One contender at one size of a case."""

from dataclasses import dataclass
from typing import Any

from .floors import Floor
from .timing import ROUNDS

OURS, MEGATRON, FLASHINFER, FLA, CUBLAS = "ours", "megatron-core", "flashinfer", "flash-linear-attention", "cublas"


@dataclass(frozen=True)
class Trial:
    """Trials that need the same kernels share a process, which compiles them once."""

    case: str
    size: str
    contender: str
    process: str
    function: str  # module:name in this package, which returns a Subject
    arguments: tuple[Any, ...]
    floor: Floor | None = None
    group: str = "core"
    candidates: int | None = None  # fewer launch settings for a peer's autotuned kernels than the run allows
    tolerance: float = 0.05  # of the relative distance from our output; 0 asks for the same bits
    rounds: int = ROUNDS
    gib: float = 0  # of GPU memory, to hold all contenders of this size at once
    whole_model: bool = False
    transformer_engine: bool = False
    warm_arguments: tuple[Any, ...] = ()  # less work on the same kernels
    package: str | None = None  # the folder of another commit's megatron_gdp
