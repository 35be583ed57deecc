"""Editing activations and taking gradients, and the commands that are built on the two."""
