"""Inputs for the manifest, one module per op."""
