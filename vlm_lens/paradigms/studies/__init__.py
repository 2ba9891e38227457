"""The small controlled study, and comparisons of saved runs."""
