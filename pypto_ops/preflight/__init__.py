"""``python -m pypto_ops preflight``: checks a model's kernels from its config alone.

`model` builds the model without weights on the simulated device, and `workloads` runs it. `tracing`
records the kernel launches, and `checking` compiles and dry-runs each distinct one. `aten_ops`
records the remaining ATen ops, and `timing` sums the modelled time of the patched and the stock
model. `survey` is the entry point.
"""
