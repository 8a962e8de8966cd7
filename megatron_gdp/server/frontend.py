"""The HTTP process. `Server` starts it with a listening socket and the channel to the engine."""

import asyncio
import contextlib
import gc
import logging
import resource
import signal
import socket
import sys
from collections.abc import Generator

import uvicorn

from .app import create_app
from .link import Link
from .messages import READ_BYTES, Setup, Unpacker
from .server import BACKLOG

GRACE_SECONDS = 2  # for clients to read the errors that end a drain
KEEP_ALIVE_SECONDS = 75  # beyond the time for which clients and proxies keep an idle connection


class _Uvicorn(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None]:
        yield


class Frontend:
    def __init__(self, listener: socket.socket, channel: socket.socket) -> None:
        self._listener, self._channel = listener, channel
        self._stop = asyncio.Event()
        self.loop = asyncio.new_event_loop()

    def drain(self) -> None:
        self.loop.call_soon_threadsafe(self._stop.set)

    def run(self) -> None:
        with self._listener, self._channel, asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            runner.run(self._serve())

    async def _serve(self) -> None:
        reader, writer = await asyncio.open_connection(sock=self._channel, limit=16 * READ_BYTES)
        unpacker, first = Unpacker(), list[object]()
        while not first and (data := await reader.read(READ_BYTES)):
            first = unpacker.feed(data)
        if not first:
            return
        [setup] = first
        assert isinstance(setup, Setup)
        link = Link(setup, writer)
        config = uvicorn.Config(
            create_app(setup, link),
            interface="asgi3",
            http="h11",  # limits the size of the headers
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=BACKLOG,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
        )
        http = _Uvicorn(config)
        serving = asyncio.create_task(http.serve([self._listener]))
        listening, stopped = asyncio.create_task(link.listen(reader)), asyncio.create_task(self._stop.wait())
        writer.write(b"\0")  # ready
        await asyncio.wait([serving, listening, stopped], return_when=asyncio.FIRST_COMPLETED)

        http.should_exit = True
        patience = setup.options.drain_seconds
        await asyncio.wait([serving, listening], timeout=patience, return_when=asyncio.FIRST_COMPLETED)
        link.end("the engine has stopped" if listening.done() else "the server is shutting down")
        await asyncio.wait([serving], timeout=GRACE_SECONDS)
        writer.close()
        for task in (serving, listening):
            if task.done():
                task.result()


def main(listener: str, channel: str) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", force=True)
    logging.getLogger(__package__).setLevel(logging.INFO)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # the usual 1,024 are fewer than a full queue
    gc.freeze()  # a full collection over PyTorch's modules would stall every stream
    frontend = Frontend(socket.socket(fileno=int(listener)), socket.socket(fileno=int(channel)))
    for number in (signal.SIGTERM, signal.SIGINT):
        frontend.loop.add_signal_handler(number, frontend.drain)
    frontend.run()


if __name__ == "__main__":
    main(*sys.argv[1:])
