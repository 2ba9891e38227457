"""The linear probe: its examples, their cross-validated fit, and the probe itself."""
