"""The halves of the built-in probes that run beside the model. All of them travel to NDIF."""
