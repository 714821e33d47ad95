"""A checkpoint's source that is a GGUF file, or the files that one was split into."""

import copy
import re
from collections import Counter
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from forerun.core.errors import ModelError, logger
from forerun.core.loader.files import failing_as
from forerun.core.loader.gguf.blocks import BLOCK_TYPES
from forerun.core.loader.gguf.choice import Found
from forerun.core.loader.gguf.config import generation_config, model_config
from forerun.core.loader.gguf.header import read_header
from forerun.core.loader.gguf.names import Entry, translate
from forerun.core.loader.gguf.tensors import FLOATS, is_readable, size_in_memory
from forerun.core.loader.gguf.tokenizer import build_tokenizer
from forerun.core.loader.tensor_files import WeightReaders, sampled_digest


class GGUFSource:
    """Gives a GGUF model's config, tokenizer and weights as transformers' files would."""

    module = None
    is_gguf = True

    def __init__(self, found: Found) -> None:
        self.name, self._paths = found.name, found.paths
        self._metadata, self._stored = read_header(found.paths[0])
        self._check_part(0, self._metadata)
        for number, path in enumerate(found.paths[1:], 1):
            metadata, stored = read_header(path)
            self._check_part(number, metadata)
            self._stored |= stored
        if len(self._stored) != (count := self._metadata.get("split.tensors.count", len(self._stored))):
            problem = f"the files of {self.name!r} hold {len(self._stored)} tensors, not {count}"
            raise ModelError(f"{problem}, so they are not of one split; download them again")
        self._kinds = Counter(tensor.kind for tensor in self._stored.values())
        self.quantised = any(kind in BLOCK_TYPES for kind in self._kinds)
        self._warned = False

    def _check_part(self, number: int, metadata: dict[str, Any]) -> None:
        own, count = metadata.get("split.no", 0), metadata.get("split.count") or 1
        if (own, count) != (number, len(self._paths)):
            raise ModelError(
                f"{self._paths[number]} is part {own + 1} of {count} of a model, which its name does not say; "
                f"keep the parts in one folder, named as NAME-{own + 1:05}-of-{count:05}.gguf"
            )

    def fetch(self, *filenames: str) -> list[Path]:
        return []

    def weight_files(self) -> list[Path]:
        return self._paths

    def size_in_memory(self, dtype: torch.dtype | None) -> int:
        return sum(size_in_memory(tensor, dtype) for tensor in self._stored.values())

    @property
    def _table(self) -> dict[str, Any]:
        return self._translated[0]

    @cached_property
    def _translated(self) -> tuple[dict[str, Any], dict[str, Entry]]:
        table = model_config(self.name, self._metadata, self._stored)
        entries = translate(self.name, self._metadata["general.architecture"], table, self._stored)
        for kind in self._kinds:
            if not is_readable(kind):
                name = next(name for name, tensor in self._stored.items() if tensor.kind == kind)
                problem = f"{self.name!r} stores {name!r} as {kind}, which the gguf package cannot read"
                raise ModelError(f"{problem}; upgrade that, or choose a file in a type such as Q4_K_M or Q8_0")
        return table, entries

    def config_json(self) -> dict[str, Any]:
        return copy.deepcopy(self._table)

    def transformers_config(self, kind: Any = None) -> Any:
        import transformers

        kind = kind or getattr(transformers, re.sub("_(?=[A-Z])", "", self._table["model_type"].title()) + "Config")
        with failing_as(f"the metadata of {self.name!r} are not valid"):
            return kind.from_dict(self.config_json(), name_or_path=self.name)

    @cached_property
    def config(self) -> Any:
        """A config for our own decoder. transformers' code needs `transformers_config`."""
        from forerun.core.loader.gguf.llama_config import LlamaConfig

        return self.transformers_config(LlamaConfig if self._table["model_type"] == "llama" else None)

    def tokenizer(self) -> Any:
        return build_tokenizer(self.name, self._metadata)

    def generation_config(self) -> dict[str, Any]:
        with failing_as(f"the metadata of {self.name!r} are not valid"):
            return generation_config(self._metadata)

    def fingerprint(self) -> str:
        return sampled_digest(repr(self._table), self._paths)

    def _warn_of_widening(self) -> None:
        widened = {kind: count for kind, count in self._kinds.items() if kind not in {*BLOCK_TYPES, *FLOATS}}
        if widened and not self._warned:
            message = "%r has %d tensors in %s, which are widened, at a cost in memory and speed; these are not: %s"
            logger.warning(message, self.name, sum(widened.values()), ", ".join(widened), ", ".join(BLOCK_TYPES))
        self._warned = True

    def tensors(self, required: bool = True, widen_to: torch.dtype = torch.float32) -> WeightReaders:
        entries = self._translated[1]
        self._warn_of_widening()
        return {name: partial(entry.read, widen_to) for name, entry in entries.items()}
