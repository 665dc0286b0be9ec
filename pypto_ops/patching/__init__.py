"""Runs Hugging Face models on this library's ops; docs/patching.md describes the design."""
