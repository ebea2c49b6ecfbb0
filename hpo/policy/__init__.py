"""The default sampler and pruner."""
