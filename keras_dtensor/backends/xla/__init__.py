"""XLA's SPMD partitioner and runtime, reached through JAX. Both Keras backends use it."""
