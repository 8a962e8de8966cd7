"""Hugging Face checkpoints of the Llama family and of dense Qwen3.5 text models."""

from .folder import load_huggingface, save_huggingface

__all__ = ["load_huggingface", "save_huggingface"]
