"""The rules that speed up generation."""
