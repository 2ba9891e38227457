"""From a study's outcomes to its tables, intervals and examples."""
