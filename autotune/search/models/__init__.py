"""Surrogate models: predictions of a policy's latency and error, made without building it."""
