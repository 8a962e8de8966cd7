"""OpenAI-style HTTP in front of an LLM. Importing this loads neither PyTorch nor FastAPI."""

from .options import ServerOptions
from .server import EngineFailure, Server

__all__ = ["EngineFailure", "Server", "ServerOptions"]
