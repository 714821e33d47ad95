"""Whether a draft model speaks the target's vocabulary. It cannot change the answer, so small differences pass."""

import logging
import re

import forerun

logger = logging.getLogger("forerun")

_MARKER = re.compile(r"<.+>|\[.+\]")  # as special tokens are named; a fine-tune often renames spare ones
_MOST_OTHER_TEXT, _MOST_RENAMED = 0.01, 0.5  # of the ids that both have
_MOST_PADDING = 1024  # rows


def _check_sizes(draft: forerun.Model, target: forerun.Model) -> None:
    smaller, larger = sorted((draft.vocab_size, target.vocab_size))
    if larger - smaller > min(smaller, _MOST_PADDING):
        raise forerun.ModelError(
            f"draft model {draft.name!r} has a vocabulary of {draft.vocab_size} and the target one of "
            f"{target.vocab_size}, and one of them has no tokenizer to compare; save the tokenizer beside each"
        )


def share_vocabulary(draft: forerun.Model, target: forerun.Model) -> bool:
    """Compare tokens if both models have them, and not sizes: models of one family pad their embeddings differently."""
    theirs, ours = draft.vocabulary(), target.vocabulary()
    if theirs is None or ours is None:
        _check_sizes(draft, target)
        return True
    shared = theirs.keys() & ours.keys()
    renamed = [token for token in shared if theirs[token] != ours[token]]
    other_text = [
        token for token in renamed if not (_MARKER.fullmatch(theirs[token]) or _MARKER.fullmatch(ours[token]))
    ]
    if not renamed:
        return True
    token = min(other_text or renamed)
    example = f"token {token} is {theirs[token]!r} there, {ours[token]!r} here"
    if len(other_text) > len(shared) * _MOST_OTHER_TEXT or len(renamed) > len(shared) * _MOST_RENAMED:
        logger.info("draft model %r has another tokenizer (%s), so text is re-tokenised", draft.name, example)
        return False
    level = logging.WARNING if other_text else logging.INFO
    logger.log(level, "draft model %r names %d tokens otherwise (%s)", draft.name, len(renamed), example)
    return True
