"""The head's product fused with its loss."""
