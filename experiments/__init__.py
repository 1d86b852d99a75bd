"""Each script is one command that writes a figure and its numbers. docs/experiments.md reads the results."""
