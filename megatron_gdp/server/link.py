"""The HTTP process's end of the channel: admits jobs, and sorts each step's pieces into them."""

import asyncio
import contextlib
import itertools
from collections.abc import Iterator

from ..inference import SamplingParams
from .errors import ApiError
from .messages import READ_BYTES, Close, Failed, Piece, Setup, Started, Stepped, Submit, Unpacker, pack


class Job:
    """One HTTP request's samples. Its pieces pile up until they are taken, so a slow client holds nobody up."""

    def __init__(self, number: int, samples: int, eager: bool) -> None:
        self.number, self.samples, self.unfinished, self.eager = number, samples, samples, eager
        self.prompts: dict[int, int] = {}  # the prompt of each of its request ids
        self.pieces: list[Piece] = []
        self.error: ApiError | None = None
        self.changed = asyncio.Event()
        self.first_token_at: float | None = None

    async def take(self) -> list[Piece]:
        await self.changed.wait()
        self.changed.clear()
        if self.error:
            raise self.error
        pieces, self.pieces = self.pieces, []
        return pieces


class Link:
    def __init__(self, setup: Setup, writer: asyncio.StreamWriter) -> None:
        self.stats, self.capacity = setup.stats, setup.slots + setup.options.max_queue
        self.samples = 0  # admitted and not yet released
        self._writer, self._numbers = writer, itertools.count()
        self._jobs: dict[int, Job] = {}
        self._owners: dict[int, Job] = {}  # by request id
        self._ended: ApiError | None = None

    def check_room(self, samples: int) -> None:
        if self._ended:
            raise ApiError(self._ended.status, str(self._ended))
        if samples > self.capacity:
            message = f"n and the prompts make {samples} samples; expected at most {self.capacity}"
            raise ApiError(400, message, "n")
        if self.samples + samples > self.capacity:
            message = f"the queue is full, with {self.samples} of {self.capacity} samples; try again later"
            raise ApiError(429, message, code="queue_full")

    @contextlib.contextmanager
    def admit(self, samples: int, eager: bool) -> Iterator[Job]:
        """A place in the queue. Leaving the block aborts whatever is left of the job."""
        self.check_room(samples)
        job = Job(next(self._numbers), samples, eager)
        self._jobs[job.number] = job
        self.samples += samples
        try:
            yield job
        finally:
            self._release(job)

    def submit(self, job: Job, requests: list[tuple[list[int], SamplingParams]]) -> None:
        if not job.error:
            self._writer.write(pack(Submit(job.number, requests, job.eager)))

    def fail(self, job: Job, error: ApiError) -> None:
        if self._release(job):
            job.error = error
            job.changed.set()

    def end(self, reason: str) -> None:
        """Fail every job, now and from now on."""
        self._ended = ApiError(503, reason)
        for job in list(self._jobs.values()):
            self.fail(job, ApiError(503, reason))

    async def listen(self, reader: asyncio.StreamReader) -> None:
        """Until the engine's process closes the channel."""
        unpacker = Unpacker()
        with contextlib.suppress(ConnectionError):
            while data := await reader.read(16 * READ_BYTES):
                for message in unpacker.feed(data):
                    self._handle(message)

    def _handle(self, message: object) -> None:
        match message:
            case Stepped(pieces, stats):
                self.stats = stats or self.stats
                self._sort(pieces)
            case Started(number, ids) if job := self._jobs.get(number):
                job.prompts = {request: index for index, request in enumerate(ids)}
                self._owners.update(dict.fromkeys(ids, job))
            case Failed(numbers, reason, refused):
                failure = f"the engine failed with {reason}; the server's log has the details"
                for job in filter(None, map(self._jobs.get, numbers)):
                    self.fail(job, ApiError.refusing(reason) if refused else ApiError(500, failure))

    def _sort(self, pieces: list[Piece]) -> None:
        now = asyncio.get_running_loop().time()
        for piece in pieces:
            if (job := self._owners.get(piece[0])) is None:
                continue
            job.pieces.append(piece)
            job.first_token_at = job.first_token_at or now
            if reason := piece[6]:
                if reason == "abort":
                    self.fail(job, ApiError(500, "the engine dropped the request"))
                    continue
                job.unfinished -= 1
                if not job.unfinished:
                    self._release(job)
            if job.eager or not job.unfinished:
                job.changed.set()

    def _release(self, job: Job) -> bool:
        if self._jobs.pop(job.number, None) is None:
            return False
        self.samples -= job.samples
        for request in job.prompts:
            del self._owners[request]
        if not self._writer.is_closing():
            self._writer.write(pack(Close(job.number)))
        return True
