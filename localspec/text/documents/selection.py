"""Chooses the passages of documents that a model gets for a question."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from localspec.text.documents import word_search
from localspec.text.documents.document import Document
from localspec.text.documents.passages import Excerpt, Passage, labelled, split

CountTokens = Callable[[str], int]
Rank = Callable[[Sequence[Passage]], Sequence[Passage]]

_MAX_BYTES, _MIN_BYTES = 1000, 64
# So many of the best passages get their neighbours, since an answer may cross a cut.
_WITH_NEIGHBOURS = 3
# About so many tokens frame a document's passages, beside its name.
_FRAME_TOKENS = 24
_MAX_MISFITS, _PIECE_CHARACTERS = 8, 20_000
_PLACE = re.compile(r"\b(page|slide|line|row)s? (\d{1,9})(?: ?(?:-|–|to) ?(\d{1,9}))?", re.I)


def select(
    documents: Sequence[Document],
    questions: Sequence[str],
    budget: int,
    count: CountTokens,
    by_meaning: Rank | None = None,
) -> list[Excerpt]:
    """Excerpts of at most `budget` tokens in all. A document without a passage gets none.

    The first of the `questions` is the one being asked, and any other came before it.
    `by_meaning` ranks passages for it, and gets those first that match its words.
    """
    if fit(documents, budget, count):
        return [Excerpt(document, document.text) for document in documents]
    short = [each for each in documents if fit([each], budget // (2 * len(documents)), count)]
    budget -= sum(count(document.fenced()) for document in short)
    size = max(_MIN_BYTES, min(_MAX_BYTES, budget // 2))
    parts = {document: split(document, size) for document in documents if document not in short}
    passages = [passage for own in parts.values() for passage in own]
    rankings: list[Sequence[Passage]] = [*word_search.ranked(passages, questions)]
    if by_meaning:
        rankings.insert(1, by_meaning(list(dict.fromkeys([*rankings[0], *passages]))))
    # Taking turns keeps the best of each ranking, which a sum of ranks could bury.
    hits = _in_turn(rankings)
    best = hits[:_WITH_NEIGHBOURS]
    near = [p for hit in best for p in parts[hit.document][max(0, hit.index - 1) : hit.index + 2]]
    named = list(_named(passages, questions[0]))
    wanted = [*named, *best, *near, *hits]
    if not (named or rankings[0]):
        # Nothing tells where to look, as with "Summarise", and a document's start says what it is.
        wanted = _in_turn([list(dict.fromkeys(wanted)), _in_turn(parts.values())])
    chosen = _within(dict.fromkeys(wanted), budget, count)
    excerpts = {document: Excerpt(document, document.text) for document in short}
    for document, own in chosen.items():
        is_whole = len(own) == len(parts[document])
        excerpts[document] = Excerpt(document, document.text) if is_whole else Excerpt.of(own)
    return [excerpts[document] for document in dict.fromkeys(documents) if document in excerpts]


def fit(documents: Iterable[Document], budget: int, count: CountTokens) -> bool:
    """Whether the documents have at most so many tokens. No more of them is counted than needed."""
    text = "\n\n".join(document.fenced() for document in documents)
    starts = range(0, len(text), _PIECE_CHARACTERS)
    counts = (count(text[start : start + _PIECE_CHARACTERS]) for start in starts)
    return all(tokens <= budget for tokens in itertools.accumulate(counts))


def _in_turn(rankings: Iterable[Sequence[Passage]]) -> list[Passage]:
    rounds = itertools.chain.from_iterable(itertools.zip_longest(*rankings))
    return list(dict.fromkeys(filter(None, rounds)))


def _named(passages: Sequence[Passage], question: str) -> Iterator[Passage]:
    """The passages at a place that the question gives, as in "page 12" or "lines 5-9"."""
    for word, first, last in _PLACE.findall(question)[:_MAX_MISFITS]:
        unit, low, high = word.lower(), int(first), int(last or first)
        for passage in passages:
            if unit in ("line", "row") and passage.document.unit in ("line", "sheet"):
                if low <= passage.lines[-1] and passage.line <= high:
                    yield passage
            elif unit == passage.document.unit and low <= int(passage.section) <= high:
                yield passage


def _within(
    wanted: Iterable[Passage], budget: int, count: CountTokens
) -> dict[Document, list[Passage]]:
    chosen: dict[Document, list[Passage]] = {}
    misfits = 0
    for passage in wanted:
        tokens = count(f"{labelled([passage])}\n\n")
        if passage.document not in chosen:
            tokens += count(passage.document.name) + _FRAME_TOKENS
        if tokens <= budget:
            budget -= tokens
            chosen.setdefault(passage.document, []).append(passage)
        elif (misfits := misfits + 1) >= _MAX_MISFITS:
            break
    return chosen
