"""The app's own two themes."""

from textual.theme import Theme

DARK = Theme(
    name="localspec-dark",
    primary="#6ea8fe",
    accent="#6ea8fe",
    success="#5fc98f",
    warning="#e5b454",
    error="#f0717b",
    foreground="#dde1e8",
    background="#14171c",
    surface="#1c2027",
    panel="#232832",
)
LIGHT = Theme(
    name="localspec-light",
    primary="#2a6fdb",
    accent="#2a6fdb",
    success="#1fa35c",
    warning="#e08a00",
    error="#d6404e",
    foreground="#22262e",
    background="#fbfbf9",
    surface="#f0f1f2",
    panel="#e6e8ec",
    dark=False,
)
