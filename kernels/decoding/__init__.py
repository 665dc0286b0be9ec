"""Fused blocks and layers for a decoding step, and sampling."""
