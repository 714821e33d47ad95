"""Seeds and streams. No generator has state: a draw is keyed by a completion's seed, a position and a purpose."""

import hashlib
import secrets
from enum import IntEnum


class Stream(IntEnum):
    """The purpose of a random draw. Draws for different purposes are independent."""

    TARGET = 0  # keyed by the position of the token that is drawn
    # The rest are keyed by the position that a draft follows. Block verification looks at draws beyond the tokens that
    # it keeps, so a later round that met the same draws again would be biased.
    DRAFT = 1
    ACCEPT = 2
    RESIDUAL = 3


def substream(stream: Stream, index: int) -> int:
    return stream + len(Stream) * index


def completion_seed(seed: int | None, choice: int) -> int:
    if seed is None:
        return secrets.randbits(62)
    return int.from_bytes(hashlib.blake2b(f"{seed}/{choice}".encode(), digest_size=8).digest()) >> 2
