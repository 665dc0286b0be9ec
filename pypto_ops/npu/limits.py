"""The hardware limits that kernels must keep. The simulator checks every launch against them."""

# CANN refuses a task whose stack passes 32 KB, and each tile operation adds to it.
TASK_OPERATIONS = 250
# Bytes of device memory for the values that pass between a launch's tasks.
WORKSPACE_LIMIT = 256_000_000
