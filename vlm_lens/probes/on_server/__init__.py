"""The built-in probes' reducers, which run beside the model."""
