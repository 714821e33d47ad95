"""Which token each row of a feature batch belongs to, and which token it predicts."""

from collections.abc import Iterable
from itertools import accumulate
from typing import Annotated, Self, TypeAlias

from pydantic import BaseModel, ConfigDict, Field, StrictInt, StrictStr, model_validator

Count: TypeAlias = Annotated[StrictInt, Field(ge=0, lt=2**63)]


class Record(BaseModel):
    """The base of a manifest and its parts, which are frozen and refuse unknown fields."""

    # Only the items are strict, so that a list from JSON becomes the tuple that it was in memory.
    model_config = ConfigDict(frozen=True, extra="forbid", protected_namespaces=(), defer_build=True)


class FeatureSequence(Record):
    """One prompt with its reply."""

    sample_id: Count = Field(description="Unique in the batch.")
    group_id: Count | None = None
    rollout_id: Count | None = None
    token_ids: tuple[Count, ...]
    loss_mask: tuple[Annotated[StrictInt, Field(ge=0, le=1)], ...] = Field(
        description="A 1 at position p marks the state at p, which predicts token p + 1. It ends in 0."
    )
    weight_versions: tuple[StrictStr, ...] = Field(default=(), description="Of the weights that wrote the reply.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        sample = f"sample {self.sample_id}"
        length = len(self.token_ids)
        if not length:
            raise ValueError(f"{sample} has no tokens")
        if len(self.loss_mask) != length:
            raise ValueError(f"{sample} has {length} tokens, but a loss mask of {len(self.loss_mask)}")
        if self.loss_mask[-1]:
            raise ValueError(f"{sample}, position {length - 1}: the loss mask must end in 0, as no token follows")
        return self


class SelectedToken(Record):
    """A position whose state is supervised."""

    sample_id: Count
    token_position: StrictInt = Field(description="In its sequence.")
    packed_position: StrictInt = Field(description="Its sequence's offset plus token_position.")
    target_token_id: Count = Field(description="The token that follows it.")


def _offsets(sequences: Iterable[FeatureSequence]) -> tuple[int, ...]:
    return (0, *accumulate(len(sequence.token_ids) for sequence in sequences))


def _fault(token: SelectedToken, sequence: FeatureSequence, offset: int) -> str | None:
    position, last = token.token_position, len(sequence.token_ids) - 1
    if position < 0:
        return "a position cannot be negative"
    if position >= last:
        return f"it must lie before the sequence's last position, {last}, as it needs a next token"
    if not sequence.loss_mask[position]:
        return "it is masked out by the loss mask"
    if token.packed_position != offset + position:
        return f"its packed position must be {offset + position}, not {token.packed_position}"
    if token.target_token_id != (following := sequence.token_ids[position + 1]):
        return f"its target must be the next token, {following}, not {token.target_token_id}"
    return None


class TokenMap(Record):
    """The sequences of a batch, packed end to end."""

    sequences: tuple[FeatureSequence, ...]
    sequence_offsets: tuple[Count, ...] = Field(description="The running total of their lengths, from 0.")
    selected_tokens: tuple[SelectedToken, ...] = Field(description="In strictly increasing packed order.")

    @classmethod
    def of(cls, sequences: Iterable[FeatureSequence]) -> Self:
        """Build the map that selects every unmasked position."""
        offsets = _offsets(sequences := tuple(sequences))
        selected = tuple(
            SelectedToken(sample_id=one.sample_id, token_position=at, packed_position=start + at, target_token_id=token)
            for one, start in zip(sequences, offsets, strict=False)
            for at, token in enumerate(one.token_ids[1:])
            if one.loss_mask[at]
        )
        return cls(sequences=sequences, sequence_offsets=offsets, selected_tokens=selected)

    @model_validator(mode="after")
    def _check_sequences(self) -> Self:
        seen = set[int]()
        for sequence in self.sequences:
            if sequence.sample_id in seen:
                raise ValueError(f"sample {sequence.sample_id} names two sequences")
            seen.add(sequence.sample_id)
        if len(self.sequence_offsets) != len(offsets := _offsets(self.sequences)):
            raise ValueError(f"sequence_offsets needs {len(offsets)} entries, not {len(self.sequence_offsets)}")
        for index, (found, right) in enumerate(zip(self.sequence_offsets, offsets, strict=True)):
            if found != right:
                raise ValueError(f"sequence_offsets[{index}] must be {right}, the lengths before it, not {found}")
        return self

    @model_validator(mode="after")
    def _check_selection(self) -> Self:
        if not self.selected_tokens:
            raise ValueError("no token is selected")
        samples = {one.sample_id: (one, at) for one, at in zip(self.sequences, self.sequence_offsets, strict=False)}
        seen = set[int]()
        previous = -1
        for token in self.selected_tokens:
            fault = _fault(token, *samples[token.sample_id]) if token.sample_id in samples else "the sample is unknown"
            if not fault and token.packed_position in seen:
                fault = "it is selected twice"
            elif not fault and token.packed_position < previous:
                fault = f"it is out of order, as packed position {token.packed_position} follows {previous}"
            if fault:
                place = f"sample {token.sample_id}, position {token.token_position}"
                raise ValueError(f"selected token of {place}: {fault}")
            seen.add(previous := token.packed_position)
        return self
