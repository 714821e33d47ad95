"""The `greedy` acceptor."""

import forerun


class Greedy(forerun.Acceptor):
    """Accepts while the draft equals the target's own pick: its argmax, or its seeded draw."""

    lossless = trees = follows_picks = capturable = True

    def accept(self, verification: forerun.Verification) -> forerun.Verdict:
        return verification.follow_picks()
