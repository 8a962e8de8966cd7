"""Checkpoints that Megatron-LM wrote, and the flags with which it reads ours."""
