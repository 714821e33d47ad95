"""Reading checkpoints: configs, tokenizers and weights."""
