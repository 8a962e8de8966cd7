"""Training on Megatron-Core: `torchrun -m megatron_gdp.training`. Nothing is imported here, so --help is quick."""
