"""Checks that every fused kernel equals its eager reference, byte for byte."""
