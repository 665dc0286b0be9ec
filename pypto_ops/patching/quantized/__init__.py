"""Runs quantised linear layers and experts on our ops, and loads them without dequantising.

`torchao.py`, `compressed.py` and `fp8.py` have the rule for each format. `loading.py` describes
what happens under `patch_on_load`.
"""
