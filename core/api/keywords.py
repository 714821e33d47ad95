"""The base of the tables of keywords that a request carries."""

from collections.abc import Mapping
from typing import Any, TypeAlias, get_args

from pydantic import BaseModel, ConfigDict, ValidationError

from forerun.core.errors import RequestError, explain, unknown

# vLLM's keywords that have no field here, each with the values that ask for nothing, and the way out for any other.
Unsupported: TypeAlias = Mapping[str, tuple[tuple[Any, ...], str]]


class Keywords(BaseModel):
    """Checked keywords, in which None means the default unless a field gives it another meaning."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    def _fill(self, values: Mapping[str, Any], kind: str, unsupported: Unsupported) -> None:
        fields = type(self).model_fields
        fields = fields | {field.alias: field for field in fields.values() if field.alias}
        given = {}
        for key, value in values.items():
            if key in unsupported:
                idle, way_out = unsupported[key]
                if value is not None and not any(isinstance(value, type(one)) and value == one for one in idle):
                    raise RequestError(f"{kind} {key!r} is not supported; {way_out}")
            elif key not in fields:
                raise RequestError(unknown(kind, key[:60], fields))
            elif value is not None or type(None) in get_args(fields[key].annotation):
                given[key] = value
        try:
            BaseModel.__init__(self, **given)
        except ValidationError as error:
            raise RequestError(explain(error, type(self), kind)) from None

    def __setstate__(self, state: dict[Any, Any]) -> None:
        """Give a pickle from an earlier release the fields that have been added since."""
        super().__setstate__(state | {"__dict__": vars(self.model_construct()) | state["__dict__"]})
