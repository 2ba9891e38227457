"""The concept study: which word, at which site, finds each labelled concept in held-out photos."""
