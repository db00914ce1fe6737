"""`localspec pair`: ranks the drafts for a target."""

from typing import Annotated

import typer

from localspec_registry import library, pairing
from localspec_registry.progress import size_text
from localspec_tui import hints
from localspec_tui.cli.loads import required, with_settings
from localspec_tui.cli.output import print_json, print_table, say
from localspec_tui.cli.parameters import AsJson, OptionalModel


def pair(
    target: OptionalModel = None,
    draft: Annotated[str | None, typer.Argument(help="Judge only this draft.")] = None,
    as_json: AsJson = False,
) -> None:
    """Rank the heads and draft models for a target, or judge one."""
    target, loading = with_settings(target, {})
    installed = library.scan()
    model = library.resolve(required(target), installed)
    if draft:
        vocab = pairing.check_match(model, pairing.resolve_draft(model, draft, installed))
        if as_json:
            print_json({"match": vocab.match, "reason": vocab.reason})
        else:
            say(f"{vocab.match}: {vocab.reason}")
        return
    candidates = pairing.rank(model, installed)
    chosen = [draft.name for draft in pairing.choose(model, installed)]
    better = pairing.better_in_catalog(model, installed)
    command = better and f"localspec pull {better.name} --no-draft"
    if as_json:
        listed = [
            {
                "name": candidate.model.name,
                "kind": "head" if pairing.is_head(candidate.model) else "model",
                "match": candidate.vocab.match,
                "reason": candidate.reason,
                "acceptance": candidate.measured,
            }
            for candidate in candidates
        ]
        print_json({"target": model.name, "auto": chosen, "candidates": listed, "pull": command})
        return
    if candidates:
        print_table(
            ("DRAFT", "SIZE", "MATCH", "RIGHT", "REASON"),
            (
                (
                    candidate.model.name,
                    size_text(candidate.model.info.size),
                    candidate.vocab.match,
                    "-" if candidate.measured is None else f"{candidate.measured:.0%}",
                    candidate.reason,
                )
                for candidate in candidates
            ),
        )
        say()
    used = "its built-in head" if chosen == [pairing.BUILT_IN] else " and ".join(chosen)
    if (named := loading.get("draft", "auto")) != "auto":
        named = " and ".join(named) if isinstance(named, list) else named
        used = f"{named or 'lookup alone'}, as settings.toml says"
    say(f"{model.name} uses {used or 'lookup alone: no installed draft suits it'}.")
    if command:
        say(f"A better draft is in the catalog: {command}")
    elif (advice := hints.about_distilling(model, installed)) and hints.is_new(f"pair: {advice}"):
        say(advice)
