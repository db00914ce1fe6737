"""Spaces out a reply's frames, which on a CPU are drawn with time the model would have used."""

import time

FRAME_SECONDS = 0.15
# With the stream's saving interval, this keeps what a crash can lose under a second.
_LONGEST_SECONDS = 0.4
_DRAWING_SHARE = 0.05


class FrameLimiter:
    """A timer that skips frames while this thread has had over its share of the processor."""

    def __init__(self) -> None:
        self._wall, self._busy = time.monotonic(), time.thread_time()

    def due(self) -> bool:
        wall, busy = time.monotonic(), time.thread_time()
        if wall - self._wall < min((busy - self._busy) / _DRAWING_SHARE, _LONGEST_SECONDS):
            return False
        self._wall, self._busy = wall, busy
        return True
