"""Hooks over an untouched model, and the runners that drive probes and edits through them."""
