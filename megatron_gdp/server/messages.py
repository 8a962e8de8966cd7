"""What the engine's process and the HTTP process tell each other, as pickles on a socket that only they hold."""

import pickle
import struct
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from .options import ServerOptions

if TYPE_CHECKING:
    from ..inference import SamplingParams, Stats
    from ..models import Tokenizer

type Tops = list[dict[int, float]]
# Plain tuples, which pickle several times faster than Deltas.
type Opening = tuple[int, list[float] | None, Tops | None]  # cached tokens, and the prompt's logprobs and tops
# A request's id, sample index, token ids, text, logprobs, tops, finish reason, and Opening if it is the first.
type Piece = tuple[int, int, list[int], str, list[float], Tops, str | None, Opening | None]

_LENGTH = struct.Struct("<Q")
READ_BYTES = 1 << 18


@dataclass(frozen=True)
class Setup:
    """The engine's first message."""

    options: ServerOptions
    name: str
    tokenizer: "Tokenizer | None"
    vocab_size: int
    max_context: int
    longest: int  # tokens in a prompt and its output that both the context and the page pool hold
    slots: int
    stats: "Stats"
    key: str | None = field(repr=False)


class Submit(NamedTuple):
    """A job is one HTTP request, and has one request of the LLM for each of its prompts."""

    job: int
    requests: "list[tuple[list[int], SamplingParams]]"
    eager: bool  # wants pieces as they come, and not only at the end


class Close(NamedTuple):
    """Follows every Submit, and aborts what has not finished."""

    job: int


class Started(NamedTuple):
    job: int
    ids: list[int]


class Failed(NamedTuple):
    jobs: list[int]
    reason: str
    refused: bool  # the request was at fault


class Stepped(NamedTuple):
    pieces: list[Piece]
    stats: "Stats | None"


def pack(message: object) -> bytes:
    payload = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(payload)) + payload


class Unpacker:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[object]:
        """The messages that `data` completes."""
        buffer, messages = self._buffer, []
        buffer += data
        while len(buffer) >= _LENGTH.size and len(buffer) >= (end := _LENGTH.size + _LENGTH.unpack_from(buffer)[0]):
            messages.append(pickle.loads(buffer[_LENGTH.size : end]))
            del buffer[:end]
        return messages
