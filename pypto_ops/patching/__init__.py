"""Runs models on this library's ops; docs/architecture.md#the-patcher describes the design."""
