"""Collected activations: their files, and reading them lazily."""
