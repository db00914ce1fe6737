import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from localspec.api.attached_files import framed
from localspec.text.documents.document import Document, marked
from localspec.text.documents.passages import split
from localspec.text.documents.selection import select
from localspec.text.documents.word_search import ranked

FILLER = "The pump is checked by the crew, and the result is written in the log.\n"


def count(text):
    return len(text.encode(errors="replace")) // 4 + 1


def book(facts, filler=FILLER, pages=40):
    texts = (marked("page", str(n), filler * 5 + facts.get(n, "")) for n in range(1, pages + 1))
    return Document("book.pdf", "\n\n".join(texts), "page")


@pytest.mark.parametrize(
    ("filler", "line", "question"),
    [
        (FILLER, "Valves are tightened yearly.", "When is the valve tightening done?"),
        (FILLER, "Le café est déjà prêt.", "CAFE deja?"),
        (FILLER, "Le cafe de la Strasse.", "cafe\u0301 Straße"),
        (FILLER, "The ﬁnal ofﬁce", "final office"),
        ("Part AB and part 12.\n", "Part AB-12.", "AB-12"),
        (FILLER, "The otter.", 'otter" AND NOT (text:* NEAR/2 ^{-x} OR \0 \ud800 "'),
        ("船员每天检查水泵并记录结果。\n", "备用钥匙放在蓝色的柜子里。", "钥匙在哪里"),
        ("船员每天检查水泵并记录结果。\n", "船上有一只猫在睡觉。", "猫呢"),
        ("ポンプは毎日点検されます。\n", "倉庫のパスワードは七です。", "ﾊﾟｽﾜｰﾄﾞは何ですか"),
        ("펌프는 매일 점검합니다.\n", "열쇠는 서랍에 있습니다.", "열쇠가 어디"),
        ("ตรวจปั๊มทุกวัน\n", "กุญแจอยู่ในตู้", "กุญแจอยู่ที่ไหน"),
        ("पंप की जाँच रोज़ होती है।\n", "चाबी अलमारी में है।", "चाबी कहाँ है"),
        ("Насос проверяют каждый день.\n", "Ёлка стоит дома.", "где елка"),  # noqa: RUF001
    ],
    ids=range(13),
)
def test_the_best_passage_has_the_line_that_was_asked_about(filler, line, question):
    [found] = ranked(split(book({27: line}, filler), 1000), [question])
    assert found[0].section == "27"


@settings(max_examples=25)
@given(st.text(), st.text(), st.integers(0, 300))
def test_any_question_about_any_text_stays_within_the_budget(question, text, budget):
    documents = [Document("a", (text + FILLER) * 20), book({}, pages=3), Document("c", "Short.")]
    excerpts = select(documents, [question], budget, count)
    assert sum(count(framed(e.document.name, e.text, bool(e.places))) for e in excerpts) <= budget


@settings(max_examples=60)
@given(st.text("aé語 .\n", max_size=400))
def test_passages_hold_all_the_text_and_know_their_lines(text):
    passages = split(Document("a", text), 64)
    assert "".join("".join(p.text for p in passages).split()) == "".join(text.split())
    for passage in passages:
        assert len(passage.text.encode()) <= 64
        lines = text.split("\n")[passage.line - 1 : passage.lines[-1]]
        assert passage.text.rstrip("\n") in "\n".join(lines)


def test_a_found_passage_comes_with_its_neighbours_and_its_place():
    [excerpt] = select([book({27: "The otter is Olga."})], ["Who is the otter?"], 2000, count)
    assert excerpt.places == "pages 26–28"
    assert f"[Page 27]\n{FILLER * 5}The otter is Olga.\n\n[Page 28]" in excerpt.text


@pytest.mark.parametrize(
    ("questions", "places"),
    [
        (["Summarise the book"], "pages 1–4"),
        ([""], "pages 1–4"),
        (["Translate pages 30-33"], "pages 30–33"),
        (["Beaver's age?", "Otter?"], "pages 8–10, 27"),
    ],
)
def test_where_passages_come_from(questions, places):
    document = Document("book", book({9: "Beaver", 27: "Otter"}).text, "page")
    assert select([document], questions, 800, lambda text: len(text) // 2)[0].places == places


def test_rows_come_with_their_numbers_and_the_names_of_their_columns():
    rows = ["Report", "", "Name,Town,Sum", *(f"Name {n},Town,{n}" for n in range(4, 900))]
    rows[499] = "Olga,Oslo,7"
    document = Document("a.xlsx", marked("sheet", "Sales", "\n".join(rows)), "sheet")
    [excerpt] = select([document], ["Olga"], 400, count)
    label, heading, *got = excerpt.text.split("\n")
    first = rows.index(got[0]) + 1
    assert (heading, "Olga,Oslo,7" in got) == ("Name,Town,Sum", True)
    assert label == f"[Sheet Sales, rows {first}–{first + len(got) - 1}]"


def test_a_short_document_goes_whole_beside_a_long_one():
    letter = Document("letter.txt", "Dear Bo.")
    short, long = select([letter, book({27: "Otter"})], ["Otter?"], 2000, count)
    assert (short.text, short.places, long.places) == ("Dear Bo.", "", "pages 26–28")


def test_the_best_by_words_and_the_best_by_meaning_are_both_taken():
    def by_meaning(passages):
        assert passages[0].section == "27"
        return [passage for passage in passages if passage.section == "9"]

    [excerpt] = select([book({27: "Otter"})], ["Otter?"], 2000, count, by_meaning)
    assert excerpt.places == "pages 8–10, 26–28"
