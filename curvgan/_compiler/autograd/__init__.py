"""Hands a graph's results to autograd, and answers the backward passes that reach them."""
