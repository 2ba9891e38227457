"""The search's maths and reducers, which run beside the model."""
