"""mHC, Sinkhorn and Qwen4's gated residual."""
