"""The engine's side of a server: take requests, step, and send what is due after each step as one message."""

import logging
import socket
import time
from typing import TYPE_CHECKING

from .messages import READ_BYTES, Close, Failed, Started, Stepped, Submit, Unpacker, pack
from .pieces import Joiner

if TYPE_CHECKING:
    from ..inference import LLM

STATS_SECONDS = 0.25

logger = logging.getLogger(__name__)


class EngineFailure(RuntimeError):
    """A server cannot go on."""


def try_out(llm: "LLM") -> None:
    """Prefill and decode once, which also compiles the kernels."""
    from ..inference import SamplingParams

    try:
        llm.generate([[0]], SamplingParams(max_tokens=2, ignore_eos=True))
    except Exception as error:
        raise EngineFailure(f"the engine cannot generate: {error!r}") from error


class Driver:
    def __init__(self, llm: "LLM", channel: socket.socket) -> None:
        self._llm, self._channel, self._unpacker = llm, channel, Unpacker()
        self._jobs: dict[int, list[int]] = {}
        self._joiner, self._stats_due = Joiner(), 0.0

    def run(self) -> None:
        """Until the HTTP process ends. The LLM is left with no request."""
        try:
            while self._receive(wait=not self._llm.has_unfinished()):
                if self._llm.has_unfinished():
                    self._step()
        except ConnectionError:
            pass
        self._close_all()
        while self._llm.has_unfinished():
            self._llm.step()

    def _receive(self, wait: bool) -> bool:
        try:
            data = self._channel.recv(READ_BYTES, 0 if wait else socket.MSG_DONTWAIT)
        except BlockingIOError:
            return True
        for message in self._unpacker.feed(data):
            match message:
                case Submit():
                    self._submit(message)
                case Close(job):
                    self._close(job)
        return bool(data)

    def _submit(self, message: Submit) -> None:
        ids = self._jobs[message.job] = []
        try:
            for prompt, params in message.requests:
                ids.append(self._llm.add_request(prompt, params))
        except Exception as error:
            if not (refused := isinstance(error, ValueError)):
                logger.exception("A request could not be added")
            self._close(message.job)
            self._send(Failed([message.job], str(error) if refused else type(error).__name__, refused))
        else:
            if message.eager:
                self._joiner.streamed.update(ids)
            self._send(Started(message.job, ids))

    def _step(self) -> None:
        llm = self._llm
        try:
            deltas = llm.step()
        except Exception as error:
            logger.exception("A step failed, and with it %d request(s)", len(self._jobs))
            self._send(Failed(list(self._jobs), type(error).__name__, refused=False))
            self._close_all()
            try_out(llm)  # after some errors, such as CUDA's, only a new process helps
            return
        stats = None
        if (now := time.monotonic()) >= self._stats_due or not llm.has_unfinished():
            stats, self._stats_due = llm.stats, now + STATS_SECONDS
        if (pieces := self._joiner.pieces(deltas, now)) or stats:
            self._send(Stepped(pieces, stats))

    def _close(self, job: int) -> None:
        for request in self._jobs.pop(job, ()):
            self._llm.abort(request)
            self._joiner.streamed.discard(request)

    def _close_all(self) -> None:
        for job in list(self._jobs):
            self._close(job)

    def _send(self, message: object) -> None:
        self._channel.sendall(pack(message))
