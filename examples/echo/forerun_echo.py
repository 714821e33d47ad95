"""A proposer that needs only the tokens."""

from pydantic import BaseModel, Field

import forerun


class Echo(forerun.TokenProposer):
    """Guesses that the last few tokens go on as they did when they last appeared."""

    class Options(BaseModel):
        match: int = Field(default=2, ge=1, description="Tokens that must be the same.")

    def guess(self, tokens: list[int], limit: int) -> list[int]:
        size = self.options.match
        for end in range(len(tokens) - 1, size - 1, -1):
            if tokens[end - size : end] == tokens[-size:]:
                return (tokens[end:] * limit)[:limit]
        return []


@forerun.hookimpl
def register_proposers(register: forerun.Register) -> None:
    register("echo", Echo)
