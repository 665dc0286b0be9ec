"""The fused loss, which computes cross-entropy without materialising the logits."""
