"""Ranks passages by the words that they share with a question, with SQLite's full-text search."""

import contextlib
import re
import sqlite3
import unicodedata
from collections.abc import Sequence

from localspec.text.documents.passages import Passage

# Without the marks (M*) as letters, a word in Hindi or Tamil would fall apart at each vowel.
_TABLE = """CREATE VIRTUAL TABLE passages USING fts5 (
    name, text, content = '', tokenize = "porter unicode61 categories 'L* N* Co M*'"
)"""
_QUERY = "SELECT rowid, -rank FROM passages WHERE passages MATCH ? ORDER BY rank, rowid"
# Accents, the vowel points of Hebrew and Arabic, and soft hyphens.
_OPTIONAL = re.compile("[\u0300-\u036f\u0591-\u05bd\u05c1\u05c2\u064b-\u0655\u0640\xad]")
# Thai, Lao, Burmese, Khmer, kana and Han put no spaces between words; Korean none before endings.
_HAN = "\u3400-\u9fff\U00020000-\U000323af"
_UNSPACED = re.compile(
    f"[\u0e00-\u0eff\u1000-\u109f\u1780-\u17d3\u3041-\u30fa\u30fc\uac00-\ud7a3{_HAN}]+"
)
_MAX_TERMS = 200
# A passage that scores below this share of the best has only the question's common words.
_LEAST_SHARE = 0.2
# SQLite gives a word that is in most passages a weight of a millionth.
_LEAST_SCORE = 0.001


def ranked(passages: Sequence[Passage], questions: Sequence[str]) -> list[list[Passage]]:
    """For each question the passages that match it, the best first. Nothing goes to the disk."""
    rankings = []
    with contextlib.closing(sqlite3.connect(":memory:")) as index:
        index.execute("PRAGMA temp_store = MEMORY")
        index.execute(_TABLE)
        index.executemany(
            "INSERT INTO passages (rowid, name, text) VALUES (?, ?, ?)",
            ((at, _folded(_name(each)), _folded(each.text)) for at, each in enumerate(passages)),
        )
        for question in questions:
            query = _query(question)
            found = index.execute(_QUERY, (query,)).fetchall() if query else []
            least = max(_LEAST_SCORE, _LEAST_SHARE * found[0][1] if found else 0)
            rankings.append([passages[at] for at, score in found if score >= least])
    return rankings


def _name(passage: Passage) -> str:
    """A page's number is no part of it, or else every number in a question would find a page."""
    document = passage.document
    return f"{document.name} {passage.section}" if document.unit == "sheet" else document.name


def _query(question: str) -> str:
    """Any of its words. Each is quoted and has only letters, so none is read as an operator.

    Words that signs join, as in `AB-12` or `3.5`, also count as a phrase.
    """
    terms: list[str] = []
    for joined in _folded(question).split():
        words = "".join(c if unicodedata.category(c)[0] in "LNM" else " " for c in joined).split()
        terms += [*words, " ".join(words)] if words else []
    terms = list(dict.fromkeys(terms))
    # A long message has its question at the start or at the end.
    del terms[_MAX_TERMS // 2 : -_MAX_TERMS // 2]
    return " OR ".join(f'"{term}"' for term in terms)


def _folded(text: str) -> str:
    """The text without case, accents and ligatures. Unspaced scripts become overlapping pairs."""
    valid = text.encode(errors="replace").decode().replace("\0", " ")
    plain = _OPTIONAL.sub("", unicodedata.normalize("NFKD", valid).casefold())
    return _UNSPACED.sub(_pairs, unicodedata.normalize("NFC", plain))


def _pairs(found: re.Match[str]) -> str:
    """A Han character can be a word, so it also stands alone."""
    run = found[0]
    pairs = (run[at : at + 2] for at in range(max(1, len(run) - 1)))
    return f" {' '.join([*pairs, *re.findall(f'[{_HAN}]', run)])} "
