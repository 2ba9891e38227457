"""The model as users hold it: loading, identity, the run loop, its two runners and TransformerLens's surface."""
