"""The routes."""

import time
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route
from starlette.types import ASGIApp

from .errors import ApiError
from .generation import Generation, Service
from .guard import OPEN_PATH, Guard
from .link import Link
from .messages import Setup
from .metrics import Metrics
from .prompts import PromptEncoder
from .schema import ChatBody, CompletionBody
from .spelling import Spelling


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, ApiError):
        return error.response()
    if isinstance(error, HTTPException):
        message = f"{request.method} {request.url.path}: {error.detail}"
        return ApiError(error.status_code, message).response(error.headers)
    return ApiError(500, "the server failed; its log has the details").response()


def create_app(setup: Setup, link: Link) -> ASGIApp:
    service = Service(setup, link, Metrics(link), PromptEncoder(setup), Spelling(setup.tokenizer))
    api = FastAPI(
        routes=[
            Route("/v1/completions", Generation(service, CompletionBody), methods=["POST"]),
            Route("/v1/chat/completions", Generation(service, ChatBody), methods=["POST"]),
        ],
        exception_handlers=dict.fromkeys([ApiError, HTTPException, Exception], _error_response),
        openapi_url=None,
        redirect_slashes=False,
    )
    card = {
        "id": setup.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "megatron-gdp",
        "max_model_len": setup.max_context,
    }

    @api.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [card]}

    @api.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        service.check_model(name)
        return card

    @api.get(OPEN_PATH)
    async def health() -> dict[str, str]:
        link.check_room(0)
        return {"status": "ok"}

    @api.get("/metrics")
    async def metrics() -> Response:
        return service.metrics.response()

    app: ASGIApp = Guard(api, setup.options, setup.key)
    if origins := setup.options.allowed_origins:
        app = CORSMiddleware(app, allow_origins=origins, allow_methods=["GET", "POST"], allow_headers=["*"])
    return service.metrics.counting(app)
