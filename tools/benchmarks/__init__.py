"""The cases of tools/benchmark.py. This is the only code that imports peers."""
