"""Sparse autoencoders and transcoders: finding them, and making their features a network's units."""
