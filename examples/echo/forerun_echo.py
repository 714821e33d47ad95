"""A proposer and an acceptor in a package of their own, each with an option."""

from pydantic import BaseModel, Field

import forerun


class Echo(forerun.TokenProposer):
    """Guesses that the text repeats with a fixed period."""

    class Options(BaseModel):
        period: int = Field(default=1, ge=1, description="Tokens in one repeat.")

    def guess(self, tokens: list[int], limit: int) -> list[int]:
        return (tokens[-self.options.period :] * limit)[:limit]


class Capped(forerun.Acceptor):
    """Accepts as `greedy` does, but only so many tokens of each draft."""

    class Options(BaseModel):
        cap: int = Field(ge=0, description="Most drafted tokens to keep in one step.")

    lossless = follows_picks = True

    def accept(self, verification: forerun.Verification) -> forerun.Verdict:
        lengths = verification.follow_picks().lengths.clamp(max=self.options.cap)
        return forerun.Verdict(lengths, verification.picks.gather(1, lengths[:, None])[:, 0])


@forerun.hookimpl
def register_proposers(register: forerun.Register) -> None:
    register("echo", Echo)


@forerun.hookimpl
def register_acceptors(register: forerun.Register) -> None:
    register("capped", Capped)
