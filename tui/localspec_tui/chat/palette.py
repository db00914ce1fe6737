"""The colours that the transcript draws with, taken from the theme."""

from dataclasses import dataclass

from textual.app import App
from textual.color import Color


@dataclass(frozen=True)
class Palette:
    """The transcript's colours. `band` lies behind the user's messages, and `tint` behind code."""

    dark: bool
    accent: str
    muted: str
    faint: str
    band: str
    tint: str
    draft: str
    head: str
    lookup: str
    error: str

    @classmethod
    def of(cls, app: App[None]) -> "Palette":
        variables, dark = app.get_css_variables(), app.current_theme.dark
        background = Color.parse(variables["background"])
        ink = Color(255, 255, 255) if dark else Color(0, 0, 0)

        def colour(name: str) -> Color:
            return Color.parse(variables[name].split()[0])

        return cls(
            dark=dark,
            accent=colour("text-primary").hex6,
            muted=background.blend(ink, 0.56).hex6,
            faint=background.blend(ink, 0.22).hex6,
            band=background.blend(colour("primary"), 0.13).hex6,
            tint=background.blend(ink, 0.045).hex6,
            draft=colour("text-success").hex6,
            head="#d2a0ff" if dark else "#8a35d1",
            lookup=colour("text-warning").hex6,
            error=colour("text-error").hex6,
        )

    def of_source(self, source: str) -> str:
        colours = {"draft": self.draft, "head": self.head, "rejected": f"strike {self.error}"}
        return "none" if source == "target" else colours.get(source, self.lookup)
