"""Run by the Python processes that tests start. Looking for garbage among torch's imports is a fifth of their time."""

import gc
import os

if "USUAL_GC" not in os.environ:
    gc.set_threshold(20_000)
