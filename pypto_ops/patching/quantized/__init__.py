"""The rules for quantised layers and experts, and their loading."""
