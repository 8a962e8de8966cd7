"""Configuration, presets, building, checkpoints and tokenizers."""

from .checkpoint import convert_checkpoint, load_checkpoint, save_checkpoint, save_megatron
from .config import ModelConfig
from .huggingface import save_huggingface
from .model import GDPModel, build_model, split_model
from .presets import PRESETS, preset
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
    "convert_checkpoint",
    "load_checkpoint",
    "preset",
    "save_checkpoint",
    "save_huggingface",
    "save_megatron",
    "split_model",
]
