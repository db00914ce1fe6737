"""`files=` and `passages=` in Python."""

import pytest

import localspec
from localspec.api import semantic_search
from localspec.api.attached_files import choose_passages
from localspec.backend.model.quantise import quantise
from localspec.text.documents.document import Document
from localspec.text.input.messages import messages_of
from localspec_registry import convert
from localspec_registry.library import index
from localspec_registry.progress import ignore
from tests.support import documents, encoders, tiny, vision

FACT = "The spare key of the winch hangs behind the galley."
QUESTION = "Where does the winch's spare key hang?"
ONE = {"max_tokens": 1}


@pytest.fixture
def model(load, tmp_path):
    return load(tiny.scripted_model(tmp_path / "m.gguf", ["ok"]), context=2048)


@pytest.fixture
def manual(tmp_path):
    (path := tmp_path / "manual.pdf").write_bytes(documents.manual(200, {137: FACT}))
    return path


@pytest.fixture
def embedder(tmp_path):
    checkpoint = encoders.write_bert(tmp_path / "bert")
    [path] = convert.build(checkpoint, tmp_path / "bert.gguf", "f16", "bert", ignore, quantise)
    index.add("bert:f16", path, "imported")
    return path


def test_files_stand_before_the_question_and_stay_in_a_conversation(model, tmp_path):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/a.txt").write_text("One")
    (tmp_path / "notes/.env").write_text("Secret")
    files = [tmp_path / "notes", documents.pdf("Two")]
    text = "notes/a.txt:\n```\nOne\n```\n\nFile 2:\n```\n[Page 1]\nTwo\n```\n\nWhy?"
    reply = model.chat("Why?", files=files, **ONE)
    assert reply.stats.prompt_tokens == model.chat(text).stats.prompt_tokens
    assert (reply.text(), reply.notices[0][-12:]) == ("ok", " notes/.env.")
    chat = model.conversation(**ONE)
    assert chat.run("Why?", files=files).notices[0] == reply.notices[0]
    chat.send("And?")
    assert [each["content"] for each in chat.messages[:3]] == [text, "ok", "And?"]


def test_a_picture_among_the_files_goes_as_an_image(load, tmp_path):
    (path := tmp_path / "a.png").write_bytes(vision.picture(1))
    chat = load(vision.write_model(tmp_path / "seer", "gemma3", context=2048)).conversation()
    chat.send("Why?", files=[path, b"Two"]).cancel()
    [asked] = messages_of(chat.messages[:1], None)
    assert (asked.images, "Two" in asked.content) == ((vision.picture(1),), True)


def test_one_line_of_200_pages_is_found_but_only_when_asked_for(model, manual):
    for ask in model.chat, model.conversation().send:
        with pytest.raises(localspec.ContextError, match="passages=True"):
            ask(QUESTION, files=[manual], truncate=True)
    chat = model.conversation()
    [notice] = chat.send(QUESTION, files=[manual], passages=True).notices
    assert notice.startswith("Of manual.pdf (200 pages) the model got only passages from page")
    asked = chat.messages[0]["content"]
    assert asked.startswith("Passages from manual.pdf:")
    assert ("137" in notice, "[Page 137]" in asked, FACT in asked) == (True, True, True)
    assert model.chat(QUESTION, files=[manual], passages=True).notices == [notice]


def test_files_that_give_no_passage_are_named(model, tmp_path):
    for name, text in ("a.txt", f"{FACT}\n" * 20), ("b.txt", "Nothing of use.\n" * 900):
        (tmp_path / name).write_text(text)
    reply = model.chat(QUESTION, files=[tmp_path / "a.txt", tmp_path / "b.txt"], passages=True)
    assert reply.notices[-1] == "The model got nothing of b.txt."


@pytest.mark.parametrize(
    ("prompt", "given", "message"),
    [
        ("Hi", {"files": "a.pdf"}, "must be a list"),
        ("Hi", {"files": ["https://example.invalid/a.pdf"]}, "never fetched"),
        ("Hi", {"files": ["absent.pdf"]}, "Cannot read absent.pdf"),
        ("Hi", {"files": [b"a"], "passages": "yes"}, "true or false"),
        ([{"role": "system", "content": "Hi"}], {"files": [b"a"]}, "a user's message"),
        ("Hi " * 3000, {"files": [b"a"], "passages": True}, "no room for a passage"),
    ],
    ids=range(6),
)
def test_bad_files_are_refused(model, prompt, given, message):
    with pytest.raises(localspec.OptionError, match=message):
        model.chat(prompt, **given)


def test_an_installed_embedder_finds_what_shares_no_word(model, embedder, monkeypatch):
    """The random BERT knows neither word, so it reads both as its unknown token."""
    lines = ["the pump is checked by the crew." * 12] * 30
    lines[20] = "ζζζ " * 60
    document, embedded = Document("a.txt", "\n".join(lines)), []

    def ask():
        embedded.clear()
        return choose_passages(model, [document], ["ωωω " * 60], lambda *_: embedded.append(1))

    monkeypatch.setattr(semantic_search, "MAX_SECONDS", 0)
    [excerpt], [notice] = ask()
    assert ("ζ" in excerpt.text, "time to search only" in notice) == (False, True)
    monkeypatch.setattr(semantic_search, "MAX_SECONDS", 3600)
    [excerpt], notices = ask()
    assert ("ζ" in excerpt.text, notices, bool(embedded)) == (True, [], True)
    assert (ask(), embedded) == (([excerpt], []), [])
