"""Adapters that run forerun inside transformers and vLLM."""
