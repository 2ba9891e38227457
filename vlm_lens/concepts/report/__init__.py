"""From a study's outcomes to its tables and examples."""
