"""The rules for indexers, the modules that choose the keys for sparse attention."""
