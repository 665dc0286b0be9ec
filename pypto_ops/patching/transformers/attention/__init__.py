"""The rules that run attention on our ops: SDPA, eager, paged, sparse and latent attention."""
