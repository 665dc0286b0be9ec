"""What ``python -m pypto_ops preflight`` does: it checks a model's kernels from its config alone.

`model` builds the model on the hollow device, `workloads` runs it as its users would, `tracing`
lists the launches, and `checking` compiles and rehearses each distinct one. `aten_ops` lists what
is left to ATen, and `timing` adds all up, patched and stock. `survey` joins them.
"""
