"""The colours that the transcript draws with, taken from the theme."""

from dataclasses import dataclass

from textual.app import App
from textual.color import Color


@dataclass(frozen=True)
class Look:
    dark: bool
    accent: str
    muted: str
    code_background: str
    draft: str
    lookup: str
    error: str

    @classmethod
    def of(cls, app: App[None]) -> "Look":
        variables, dark = app.get_css_variables(), app.current_theme.dark
        background = Color.parse(variables["background"])
        ink = Color(255, 255, 255) if dark else Color(0, 0, 0)

        def colour(name: str) -> str:
            return Color.parse(variables[name].split()[0]).hex6

        return cls(
            dark=dark,
            accent=colour("text-primary"),
            muted=background.blend(ink, 0.55).hex6,
            code_background=background.blend(ink, 0.06).hex6,
            draft=colour("text-success"),
            lookup=colour("text-warning"),
            error=colour("text-error"),
        )

    def of_source(self, source: str) -> str:
        colours = {"draft": self.draft, "target": "none", "rejected": f"strike {self.error}"}
        return colours.get(source, self.lookup)
