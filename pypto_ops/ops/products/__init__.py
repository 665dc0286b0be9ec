"""Linear layers: plain, quantised and with LoRA."""
