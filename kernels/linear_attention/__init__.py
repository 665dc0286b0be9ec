"""The gated delta rule and its causal convolution."""
