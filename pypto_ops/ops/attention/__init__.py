"""Dense, paged, sparse and latent attention."""
