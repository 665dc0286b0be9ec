"""The rules for layers that torchao or compressed-tensors has quantised."""
