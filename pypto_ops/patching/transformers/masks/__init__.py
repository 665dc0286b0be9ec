"""Attention masks that are passed as descriptions, and built only if other code reads them."""
