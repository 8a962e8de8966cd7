"""Where a server listens, whom it answers and how much it takes."""

import functools
import ipaddress
import os
import re
from dataclasses import dataclass, field

from ..data.options import require

KEY_VARIABLE = "MEGATRON_GDP_API_KEY"


@functools.lru_cache(16)
def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    host: str = "127.0.0.1"
    """The address to listen on. Any but loopback needs an API key or --allow-anonymous."""
    port: int = 8000
    """0 takes a free one."""
    api_key: str | None = field(default=None, repr=False)
    """What clients must send as their bearer token. Default: $MEGATRON_GDP_API_KEY, which `ps` does not show."""
    allow_anonymous: bool = False
    """Without a key, answer on any address and under any host name."""
    allowed_origins: tuple[str, ...] = ()
    """Web pages that may call the server, such as http://localhost:3000."""
    max_queue: int = 1024
    """Samples that may wait beyond those that run. Further requests get 429."""
    max_body_bytes: int = 4 * 2**20
    """A larger request gets 413."""
    drain_seconds: float = 25.0
    """How long requests may go on after SIGTERM or Ctrl-C."""
    log_requests: bool = True
    """A line on stderr for each generation, without its text."""

    def key(self) -> str | None:
        return os.environ.get(KEY_VARIABLE) if self.api_key is None else self.api_key

    def check(self) -> None:
        require("port", self.port, 0 <= self.port < 2**16, "an integer from 0 to 65535")
        require("max_queue", self.max_queue, self.max_queue >= 0, "0 or more")
        require("max_body_bytes", self.max_body_bytes, self.max_body_bytes > 0, "a positive number")
        require("drain_seconds", self.drain_seconds, 0 <= self.drain_seconds <= 86400, "a number from 0 to 86400")
        for origin in self.allowed_origins:
            valid = re.fullmatch(r"[a-z][a-z+.-]*://[^/*\s]+", origin) is not None
            require("allowed_origins", origin, valid, "a scheme, host and port, such as http://localhost:3000")
        if (key := self.key()) is None:
            safe = self.allow_anonymous or is_loopback(self.host)
            require("host", self.host, safe, f"a loopback address, a key in ${KEY_VARIABLE}, or --allow-anonymous")
        elif not re.fullmatch("[!-~]+", key):
            source = f"${KEY_VARIABLE}" if self.api_key is None else "--api-key"
            raise ValueError(f"{source} is empty or cannot go in a header; expected printable ASCII without spaces")
        elif self.allow_anonymous:
            raise ValueError(f"--allow-anonymous came with --api-key or ${KEY_VARIABLE}; expected only one of them")
