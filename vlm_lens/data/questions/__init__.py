"""Records in the layouts that benchmarks use, from files, tables and lists, as the parts of a sample."""
