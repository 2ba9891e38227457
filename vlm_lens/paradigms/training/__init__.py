"""Building a reference model from pretrained parts, and training it in stages."""
