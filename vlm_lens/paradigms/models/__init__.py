"""The reference models, as transformers classes. They know nothing of hooks, so that `vl.load` can import them."""
