"""Who may call: checked from the headers alone, before a byte of the body is read."""

import hashlib
import hmac
import re

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from .errors import ApiError
from .options import KEY_VARIABLE, ServerOptions, is_loopback

OPEN_PATH = "/health"


def _digest(key: str) -> bytes:
    """Of one length, so that the time of a comparison does not tell the key's."""
    return hashlib.sha256(key.encode()).digest()


class Guard:
    def __init__(self, app: ASGIApp, options: ServerOptions, key: str | None) -> None:
        self._app, self._options = app, options
        self._digest = None if key is None else _digest(key)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self._refusal(scope["path"], Headers(scope=scope))
        await (error.response() if error else self._app)(scope, receive, send)

    def _refusal(self, path: str, headers: Headers) -> ApiError | None:
        origin = headers.get("origin")
        if origin is not None and origin not in self._options.allowed_origins:
            return ApiError(403, f"a page of {origin!r} may not call this server; see --allowed-origins")
        if self._digest is not None:
            scheme, _, token = headers.get("authorization", "").partition(" ")
            known = hmac.compare_digest(_digest(token.strip()), self._digest) and scheme.lower() == "bearer"
            if not known and path != OPEN_PATH:
                message = "the API key is missing or wrong; expected the header 'Authorization: Bearer KEY'"
                return ApiError(401, message, code="invalid_api_key")
        elif not self._options.allow_anonymous:
            # A page whose own name resolves to loopback is of the same origin in the browser's eyes.
            host = headers.get("host", "")
            if not is_loopback(re.sub(r":\d+$", "", host).strip("[]")):
                return ApiError(403, f"Host is {host!r}; expected a loopback name, or a server with ${KEY_VARIABLE}")
        return None
