"""The rules for linear attention: the gated delta rule and its causal convolution."""
