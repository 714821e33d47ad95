"""The progress bar of collecting and training."""

import sys

from tqdm import tqdm

_LOG_SECONDS = 30  # between updates, where each would be a line of a log


def progress_bar(label: str, shown: bool) -> tqdm:
    """Make a bar that runs from 0 to 1."""
    interval = 0.5 if sys.stderr.isatty() else _LOG_SECONDS
    layout = "{l_bar}{bar}| {elapsed}{postfix}"
    return tqdm(desc=label, total=1.0, bar_format=layout, disable=not shown, mininterval=interval, miniters=0)
