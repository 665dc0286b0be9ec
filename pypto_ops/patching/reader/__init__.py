"""Reads Python source, and rewrites it to call formulas. It knows nothing of transformers."""
