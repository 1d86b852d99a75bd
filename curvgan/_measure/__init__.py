"""Time, memory and error, for the command line, the benchmarks and the experiments."""
