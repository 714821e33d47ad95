"""The `filler` proposer."""

import forerun


class Filler(forerun.Proposer):
    """Fills every draft with one arbitrary token, at no cost: a stand-in for measuring with `synthetic` acceptance."""

    def propose(self, proposal: forerun.Proposal) -> forerun.Draft:
        return forerun.Draft.from_lists([0] * limit for limit in proposal.limits)


@forerun.hookimpl
def register_proposers(register: forerun.Register) -> None:
    register("filler", Filler)
