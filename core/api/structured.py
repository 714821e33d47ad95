"""The forms that a request can hold its output to."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from forerun.core.config.user_files import parse_json
from forerun.core.errors import RequestError, explain

_SCHEMA_DEPTH = 64  # of tables and lists
_SCHEMA_REACH = 1500  # the most for its depth times its distinct $refs
_FORM_CHARACTERS = 131_072
_Text = Annotated[str, Field(min_length=1)]


def _check_nesting(schema: Any) -> None:
    """llguidance follows references by recursion, and too long a chain of them would crash the process."""
    level, depth = [schema], 0
    references = set[str]()
    while tables := [one for one in level if isinstance(one, dict | list | tuple)]:
        if (depth := depth + 1) > _SCHEMA_DEPTH:
            raise ValueError(f"the schema is nested more than {_SCHEMA_DEPTH} deep; flatten it")
        references.update(str(one["$ref"]) for one in tables if isinstance(one, dict) and "$ref" in one)
        level = [item for one in tables for item in (one.values() if isinstance(one, dict) else one)]
    if depth * len(references) > _SCHEMA_REACH:
        raise ValueError(
            f"the schema has {len(references)} distinct $refs and is {depth} deep, and their product may be at most "
            f"{_SCHEMA_REACH}; simplify it"
        )


class StructuredOutputsParams(BaseModel):
    """The form that a completion must take. Give exactly one."""

    model_config = ConfigDict(extra="forbid", frozen=True, populate_by_name=True)

    json_schema: dict[str, Any] | str | None = Field(default=None, alias="json", description="A JSON Schema.")
    json_object: Literal[True] | None = Field(default=None, description="Any JSON object.")
    regex: str | None = Field(default=None, description="A regular expression, for the whole text.")
    choice: tuple[_Text, ...] | None = Field(
        default=None, min_length=1, max_length=1024, description="One of these texts."
    )

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise RequestError(explain(error, type(self), "structured output key")) from None

    @property
    def json(self) -> dict[str, Any] | str | None:  # type: ignore[override]
        """The schema under vLLM's name, which pydantic does not allow a field to have."""
        return self.json_schema

    def _schema_table(self) -> Any:
        return parse_json(self.json_schema, "the schema") if isinstance(self.json_schema, str) else self.json_schema

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        if sum(form is not None for form in (self.json_schema, self.json_object, self.regex, self.choice)) != 1:
            raise ValueError("structured output takes exactly one of json, json_object, regex and choice")
        _check_nesting(self._schema_table())
        if len(repr((self.json_schema, self.regex, self.choice))) > _FORM_CHARACTERS:
            raise ValueError(f"the form of the output has more than {_FORM_CHARACTERS} characters; shorten it")
        return self
