"""Runs models on this library's ops; docs/patching-internals.md describes the design."""
