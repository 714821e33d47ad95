"""The protocol for logits processors that keep state."""

import copy
from abc import ABC, abstractmethod
from typing import Self

from torch import Tensor


class LogitsRule(ABC):
    """A logits processor with state. Drafts are tried on forks; only committed tokens advance a completion's copy."""

    @abstractmethod
    def apply(self, logits: Tensor) -> Tensor:
        """Return the [V] logits for the next token. They may be changed in place."""

    @abstractmethod
    def advance(self, token: int) -> None:
        """Move past one more output token."""

    def fork(self) -> Self:
        """Return an independent copy. Override this if a deep copy is slow."""
        return copy.deepcopy(self)
