"""Fills, `axpy` and the gated activations."""
