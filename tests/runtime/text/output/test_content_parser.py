from localspec.backend.chat.template import ParsedReply, ReplyRules
from localspec.text.output.content_parser import ContentParser


class Revising(ReplyRules):
    """Takes the start of a tag for text, until the tag is whole."""

    def __init__(self):
        pass

    def parse(self, runs, whole):
        return ParsedReply(text="".join(text for text, _ in runs).replace("<tag>", ""))


def test_text_goes_on_after_the_parser_has_revised_it():
    parser = ContentParser(Revising(), [], "")
    pieces = [
        piece for text in ("One <ta", "g>", "two", " three") for piece in parser.feed(text, -1, "")
    ]
    assert "".join(piece.text for piece in pieces + parser.finish(False)) == "One <tatwo three"
