"""The maps, and the reducers that fit them, which run beside the model."""
