"""The rules for models with several residual streams, such as DeepSeek-V4 and Qwen4."""
