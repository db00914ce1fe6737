from types import SimpleNamespace

import pytest

from localspec_tui.chat import frame_limiter


@pytest.mark.parametrize(("cost", "ticks_apart"), [(0.005, 1), (0.012, 2), (0.1, 3)])
def test_slow_frames_are_drawn_less_often_but_never_stop(monkeypatch, cost, ticks_apart):
    clock = SimpleNamespace(wall=0.0, busy=0.0)
    fake = SimpleNamespace(monotonic=lambda: clock.wall, thread_time=lambda: clock.busy)
    monkeypatch.setattr(frame_limiter, "time", fake)
    frames, drawn = frame_limiter.FrameLimiter(), []
    for tick in range(12):
        clock.wall += frame_limiter.FRAME_SECONDS
        if frames.due():
            clock.busy += cost
            drawn.append(tick)
    assert drawn == list(range(0, 12, ticks_apart))
