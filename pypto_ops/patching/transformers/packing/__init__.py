"""Keeps the documents of a packed batch from seeing each other. Start at `packing.py`."""
