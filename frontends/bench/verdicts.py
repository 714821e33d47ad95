"""Says from a speed-up's interval whether an engine is slower than plain decoding."""

LEAST_SPEEDUP = 0.98
SLOWER, UNCLEAR, NOT_SLOWER = "slower", "unclear", "not_slower"


def verdict(interval: list[float] | None) -> str:
    if interval and interval[1] < LEAST_SPEEDUP:
        return SLOWER
    return NOT_SLOWER if interval and interval[0] >= LEAST_SPEEDUP else UNCLEAR
