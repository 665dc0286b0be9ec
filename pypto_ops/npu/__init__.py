"""Runs ops on the PrivateUse1 device: an Ascend NPU, or the simulated one."""
