"""Checks a head that forerun trained against the model that it is to draft for."""

from forerun.core.errors import logger
from forerun.core.loader.identity import HEAD_KEY, SAMPLE_KEY, Identifier, ModelIdentity
from forerun.core.models.head_loader import HeadLoader


def require_target(head: HeadLoader, target: Identifier, allow_other_weights: bool) -> None:
    """Refuse a head that was trained for another model. A head reads ids, so the tokenizer does not count."""
    if HEAD_KEY not in head.config:
        return
    trained = head.parse(ModelIdentity, head.config[HEAD_KEY])
    # The target's vocabulary may have been padded or resized since.
    vocab_size = head.config.get("transformer_layer_config", head.config).get("vocab_size")
    same_config = trained.config_digest in (target.config_digest(), target.config_digest(vocab_size=vocab_size))
    if same_config and allow_other_weights:
        return
    if SAMPLE_KEY in head.config:
        same_weights = head.config[SAMPLE_KEY] == target.sample_for(trained.weight_version)
    else:
        same_weights = target.has_weights(trained.weight_version)
    if same_weights and not same_config:
        logger.warning("head %r was trained on these weights with another config, so may draft worse", head.name)
    elif same_weights is None and same_config:
        logger.warning("head %r is taken on trust, as the weights of %r can no longer be read", head.name, target.name)
    elif not same_weights:
        way_out = ", or set the option allow_other_weights to use it as it is" if same_config else ""
        raise head.error(
            f"was trained on {trained.name!r}, with another {'weight version' if same_config else 'model config'} "
            f"than {target.name!r} has; train a head for this model{way_out}"
        )
