"""The rules for transformers' models, in a folder for each family.

A rule recognises transformers' code in one of three ways:

- By its structure, for the code that joins a decoder layer's parts (`decoding/joints.py`).
- By its name, confirmed by a trial on small inputs. This suits the functions that transformers
  itself swaps for other kernels: SDPA, the delta rule, the convolution and the experts.
- By a digest of its syntax, for code that loops, branches on state or writes in place, and for
  eager attention (`upstream.py`).
"""
