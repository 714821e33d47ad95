"""A Llama config that is quick to import."""

from transformers import PreTrainedConfig


class LlamaConfig(PreTrainedConfig):
    """Holds the values of transformers' class of this name, whose import of much of torch takes over a second."""

    model_type = "llama"
