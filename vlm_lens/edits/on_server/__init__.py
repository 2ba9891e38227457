"""What the built-in edits and selections do beside the model."""
