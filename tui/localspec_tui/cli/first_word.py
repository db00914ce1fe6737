"""Tells whether the first argument of `run` is the model, a preset or the start of the prompt."""

import contextlib
import difflib
import os
import re
from collections.abc import Container, Sequence

from localspec_registry import library
from localspec_registry.errors import ModelFileError, ModelNotFoundError
from localspec_registry.library import catalog

_ADVICE = "If that word is the prompt or starts it, name a model, or quote several words together."
# A version or a size, a tag, or a path.
_SHAPED_LIKE_A_NAME = re.compile(r"[a-z][.-]?\d|\w:\w|[\w.~][/\\][\w.]", re.ASCII)
# Well-known families, which the catalog may lack.
_FAMILIES = ("codellama", "deepseek", "devstral", "gpt", "llava", "mistral", "mixtral", "phi")
# These are whole instructions, as in `git diff | localspec run review`.
_INSTRUCTIONS = {
    "analyse", "analyze", "answer", "check", "classify", "compare", "continue", "correct", "debug",
    "define", "describe", "explain", "fix", "improve", "proofread", "rephrase", "review", "rewrite",
    "shorten", "simplify", "summarise", "summarize", "summary", "tldr", "translate",
}  # fmt: skip
# Any lower, and "when" is a mistyped "qwen".
_LEAST_LIKENESS = 0.8


def is_preset(first: str, presets: Container[str]) -> bool:
    """Whether the first argument is a preset. A model of the same name wins."""
    if first in presets:
        with contextlib.suppress(ModelNotFoundError, ModelFileError):
            library.resolve(first)
            return False
    return first in presets


def is_model(arguments: Sequence[str], has_input: bool) -> bool:
    """Whether the first argument is a model. One that is probably meant as a model is an error."""
    first, *rest = arguments
    if first.startswith("@") or not first:
        return False
    installed = library.scan()
    try:
        library.resolve(first, installed)
    except (ModelNotFoundError, ModelFileError) as error:
        # A word such as "docs" may also be the name of a file here. Any other file is broken.
        broken = isinstance(error, ModelFileError) and not os.path.exists(first)
        is_the_only_text = len(first.split()) > 1 and not (rest or has_input)
        is_a_path = first.lower().endswith(".gguf") and not is_the_only_text
        if broken or is_a_path or catalog.find(first):
            raise
        # These are the places of MODEL in `run MODEL "A prompt"` and in `cat FILE | run MODEL`.
        in_its_place = len(rest[0].split()) > 1 and rest[0][0] != "@" if rest else has_input
        if may_be_a_name(first) and (in_its_place or _resembles_a_name(first, installed)):
            raise type(error)(f"{error} {_ADVICE}") from error
        return False
    return True


def may_be_a_name(argument: str) -> bool:
    is_one_word = re.fullmatch(r"(?!@)[!-~]+(?<![,:;?!])", argument)
    return bool(is_one_word) and argument.lower() not in _INSTRUCTIONS


def _resembles_a_name(word: str, installed: library.Library) -> bool:
    word = word.lower()
    if _SHAPED_LIKE_A_NAME.search(word):
        return True
    names = [entry.family for entry in catalog.entries()] + [m.name for m in installed.models]
    families = {name.rpartition("/")[2].partition(":")[0] for name in names} | set(_FAMILIES)
    families |= {re.split(r"[^a-z]", family)[0] for family in families}
    # difflib rates two swapped letters low.
    swapped = (word[:n] + word[n + 1] + word[n] + word[n + 2 :] for n in range(len(word) - 1))
    long = [family for family in families if len(family) > 3]
    return (
        word in families
        or any(each in long for each in swapped)
        or bool(difflib.get_close_matches(word, long, 1, _LEAST_LIKENESS))
    )
