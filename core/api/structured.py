"""The forms that a request can hold its output to."""

from typing import Any, Literal, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from forerun.core.api.keywords import Keywords, Unsupported
from forerun.core.config.user_files import parse_json

_SCHEMA_DEPTH = 64  # of tables and lists
_SCHEMA_REACH = 1500  # the most for its depth times its distinct $refs
_FORM_CHARACTERS = 131_072
_MOST_CHOICES = 1024
_UNSUPPORTED: Unsupported = {"structural_tag": ((), "write the tags and their schemas as a Lark `grammar`")}


def check_nesting(schema: Any) -> None:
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


class StructuredOutputsParams(Keywords):
    """The form that a completion must take. Give exactly one."""

    model_config = ConfigDict(frozen=True, populate_by_name=True)

    json_schema: dict[str, Any] | str | None = Field(default=None, alias="json", description="A JSON Schema.")
    json_object: Literal[True] | None = Field(default=None, description="Any JSON object.")
    regex: str | None = Field(default=None, description="A regular expression, for the whole text.")
    choice: tuple[str, ...] | None = Field(default=None, fail_fast=True, description="One of these texts.")
    grammar: str | None = Field(default=None, description="A context-free grammar, in GBNF or Lark.")
    whitespace_pattern: str | None = Field(default=None, description="A regex for the space between JSON's tokens.")
    disable_any_whitespace: bool = Field(default=False, description="Keep JSON's layout fixed, as it is by default.")
    disable_additional_properties: bool = Field(default=False, description="Allow only the keys that a schema lists.")

    def __init__(self, /, **values: Any) -> None:
        self._fill(values, "structured output key", _UNSUPPORTED)

    @property
    def json(self) -> dict[str, Any] | str | None:  # type: ignore[override]
        """The schema under vLLM's name, which pydantic does not allow a field to have."""
        return self.json_schema

    def _schema_table(self) -> Any:
        if self.json_object:
            return {"type": "object"}
        return parse_json(self.json_schema, "the schema") if isinstance(self.json_schema, str) else self.json_schema

    @field_validator("json_object", mode="before")
    @classmethod
    def _false_is_not_given(cls, value: Any) -> Any:
        return None if value is False else value

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        forms = (self.json_schema, self.json_object, self.regex, self.choice, self.grammar)
        if sum(form is not None for form in forms) != 1:
            raise ValueError("structured output takes exactly one of json, json_object, regex, choice and grammar")
        if self.choice is not None and not 0 < len(self.choice) <= _MOST_CHOICES:
            raise ValueError(f"choice has {len(self.choice)} texts; give at least 1 and at most {_MOST_CHOICES}")
        if self.disable_any_whitespace and self.whitespace_pattern:
            raise ValueError("disable_any_whitespace contradicts whitespace_pattern; drop one")
        check_nesting(self._schema_table())
        if len(repr((forms, self.whitespace_pattern))) > _FORM_CHARACTERS:
            raise ValueError(f"the form of the output has more than {_FORM_CHARACTERS} characters; shorten it")
        return self
