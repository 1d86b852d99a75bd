"""Makes a graph's calls without compiling them, to learn what they do and to have a reference."""
