"""The rules for transformers' models. `upstream.py` lists the code that they rely on."""
