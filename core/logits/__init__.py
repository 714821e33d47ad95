"""Each request's logits processors, structured output included."""
