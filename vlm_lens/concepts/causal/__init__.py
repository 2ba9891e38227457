"""The causal test: whether the model's answer rests on a detector's patches and word."""
