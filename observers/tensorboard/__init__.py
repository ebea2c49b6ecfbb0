"""A trial's curves and its HParams row in TensorBoard."""
