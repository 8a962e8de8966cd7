"""A server's two processes. HTTP has its own, since in the engine's it would hold the GIL between steps."""

import contextlib
import os
import socket
import subprocess
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Self

from .driver import Driver, EngineFailure, try_out
from .messages import Setup, pack
from .options import KEY_VARIABLE, ServerOptions

if TYPE_CHECKING:
    from ..inference import LLM

BACKLOG = 4096
EXIT_SECONDS = 5


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=BACKLOG)
    except OSError as error:
        reason = str(error.strerror).partition(" (while")[0]
        raise OSError(f"cannot listen on --host {host} --port {port}: {reason}") from error


def _start_frontend(listener: socket.socket, channel: socket.socket) -> subprocess.Popen[bytes]:
    sockets = [listener.fileno(), channel.fileno()]
    environment = {name: value for name, value in os.environ.items() if name != KEY_VARIABLE}
    return subprocess.Popen(
        [sys.executable, "-P", "-m", f"{__package__}.frontend", *map(str, sockets)],
        stdin=subprocess.DEVNULL,
        pass_fds=sockets,
        env=environment | {"PYTHONPATH": os.pathsep.join(sys.path)},
        start_new_session=True,  # Ctrl-C reaches it only through `drain`
    )


class Server:
    """Takes its port and starts the HTTP process at once, so load the model afterwards. Use it in a `with`."""

    def __init__(self, options: ServerOptions | None = None) -> None:
        self.options = options = options or ServerOptions()
        options.check()
        self.draining = self._serving = False
        with _listen(options.host, options.port) as listener:
            host, port = listener.getsockname()[:2]
            self.url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
            self._channel, theirs = socket.socketpair()
            self._channel.setblocking(True)
            with theirs:
                self._frontend = _start_frontend(listener, theirs)

    def run(self, llm: "LLM", name: str, ready: Callable[[], object] = lambda: None) -> None:
        """Serve `llm` as the model `name`, stepping it in this thread, until `drain` has taken effect."""
        from ..ops.attention import PAGE_TOKENS

        if (size := llm.model.split.tp_size) > 1:  # the other ranks would never hear of a request
            raise ValueError(f"llm has tensor_model_parallel_size={size}; expected 1, since a server runs on one rank")
        try_out(llm)
        context, options = llm.context, self.options
        setup = Setup(
            options,
            name,
            llm.tokenizer,
            context.vocab_size,
            context.max_context,
            min(context.max_context, context.pools.pages * PAGE_TOKENS + 1),
            context.pools.slots,
            llm.stats,
            options.key(),
        )
        with contextlib.suppress(ConnectionError):
            self._channel.sendall(pack(setup))
            if self._channel.recv(1):
                self._serving = True
                ready()
                Driver(llm, self._channel).run()
        if (status := self._frontend.wait()) and (self._serving or not self.draining):
            raise EngineFailure(f"the HTTP process ended with status {status}")

    def drain(self) -> None:
        """Refuse new connections and let requests finish. Any thread or signal handler may call this."""
        self.draining = True
        self._frontend.terminate()

    def close(self) -> None:
        """Requests that are still open get an error."""
        self._channel.close()
        try:
            self._frontend.wait(EXIT_SECONDS if self._serving else 0)
        except subprocess.TimeoutExpired:
            self._frontend.kill()
            self._frontend.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
