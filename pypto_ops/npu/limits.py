"""What this library's kernels may ask of a card. The simulator holds every launch to it."""

# CANN refuses a task whose stack passes 32 KB, and each tile operation adds to it.
TASK_OPERATIONS = 250
# Bytes of device memory for the values that pass between a launch's tasks.
WORKSPACE_LIMIT = 256_000_000
