"""What `patch` knows of the libraries that train a model: transformers' Trainer, TRL and PEFT."""
