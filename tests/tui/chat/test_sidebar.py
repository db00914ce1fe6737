from datetime import datetime

import pytest

from localspec_tui.chat.widgets.sidebar import when_text


@pytest.mark.parametrize(
    ("changed", "text"),
    [("2027-01-01 00:05", "00:05"), ("2026-12-31 23:59", "31 Dec"), ("2026-01-01 12:00", "2026")],
)
def test_a_chat_shows_as_much_of_its_date_as_tells_it_apart(changed, text):
    assert when_text(datetime.fromisoformat(changed), datetime(2027, 1, 1, 9)) == text
