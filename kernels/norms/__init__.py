"""RMSNorm and rotary embeddings."""
