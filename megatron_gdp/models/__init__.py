"""Configuration, presets, building, checkpoints and tokenizers."""

from .checkpoint import load_checkpoint, save_checkpoint
from .config import PRESETS, ModelConfig, preset
from .model import GDPModel, build_model
from .tokenizer import ByteTokenizer, HuggingFaceTokenizer, TextStream, Tokenizer

__all__ = [
    "PRESETS",
    "ByteTokenizer",
    "GDPModel",
    "HuggingFaceTokenizer",
    "ModelConfig",
    "TextStream",
    "Tokenizer",
    "build_model",
    "load_checkpoint",
    "preset",
    "save_checkpoint",
]
