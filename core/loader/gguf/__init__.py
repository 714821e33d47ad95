"""A GGUF file as a model: its config, tokenizer and weights."""
