import re

import numpy as np
import pytest

import localspec
from localspec.api.model import engine_of
from localspec.backend.grammar import matcher
from localspec.backend.grammar.definition import Grammar
from localspec.options import request_options
from localspec.sampling.constraint import constraint_for
from localspec.text.output.encoded import EncodedPrompt
from localspec.text.output.reasoning import ReasoningTags
from tests.support import tiny
from tests.support.systems import changes_a_loaded_file

CALL = 'calls: "<call>" /[0-9]/ "</call>"'


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        ('root ::= word "ing"\nword ::= [a-z]+', "walking", "walk"),
        ('root ::= ("cart" | "carton") "oon"', "cartoon", "carton"),
        (r'root ::= "caf\u00e9" "\x21" "\U0001F600"', "café!😀", "cafe!😀"),
        (r'root ::= "\[" [a-z\-]+ "\]"', "[a-b]", "[a.b]"),
        ('root ::= start\nstart ::= "a" . "b"', "a\nb", "ab"),
        ('root ::= A-b a-B\nA-b ::= "x"\na-B ::= "y"', "xy", "xx"),
        ('root ::= root "+" [0-9] | [0-9]', "1+2+3", "1+"),
        ('root ::= a_b\na_b ::= "x"', "x", "y"),
        ('root ::= "a"{1,2001}', "a" * 2001, "a" * 2002),
        ('start: "x" /[0-9]+/', "x12", "x"),
    ],
    ids=lambda text: text[:30],
)
def test_what_a_grammar_means(matches, grammar, good, bad):
    assert matches(good, grammar=grammar)
    assert not matches(bad, grammar=grammar)


@pytest.mark.parametrize(
    ("grammar", "named"),
    [
        ("root ::= missing", "missing"),
        ("root ::= (", r"expecting '\)'"),
        ('other ::= "a"', "root"),
        ("start: missing", "missing"),
        ('root ::= "\ud800"', "surrogates"),
        ("", "grammar"),
    ],
)
def test_a_broken_grammar_is_named_in_the_error_alone(model, grammar, named, capfd):
    with pytest.raises(localspec.GrammarError, match=named):
        model.chat("Hi", grammar=grammar)
    assert capfd.readouterr() == ("", "")


def test_a_reply_with_a_draft(load, files):
    reply = load(files["target"], files["good"]).chat("Hi", grammar='root ::= [0-9]{3} "-" [a-c]')
    assert re.fullmatch(r"\d{3}-[a-c]", reply.text())
    assert reply.finish_reason == "stop"


@pytest.mark.parametrize("seed", range(5))
def test_the_text_that_is_shown_is_the_text_that_matched(model, seed):
    """Neither control tokens nor malformed UTF-8, both of which llama.cpp lets through."""
    wild = {"temperature": 100, "top_k": 0, "top_p": 1, "min_p": 0, "seed": seed}
    text = model.chat("Hi", grammar="root ::= .{100}", **wild).text()
    assert len(text) == 100
    assert "\ufffd" not in text


def test_a_control_token_passes_where_it_is_named(tokenizer):
    token = next(s for s in tokenizer.specials if s.spelling == "<|im_start|>").token
    for grammar, passes in (
        (Grammar("root ::= .*"), False),
        (Grammar("calls: /.*/", "calls"), False),
        (Grammar("calls: /.*/", "calls", preserved=frozenset({token})), True),
        (Grammar("root ::= <|im_start|>"), True),
        (Grammar(f"root ::= <[{token}]>"), True),
    ):
        assert constrain(tokenizer, grammar).allows(np.array([token]))[0] == passes


def constrain(tokenizer, grammar, **prompt):
    return constraint_for(
        request_options({}), tokenizer, EncodedPrompt([], grammar=grammar, **prompt)
    )


def next_after(constraint, tokenizer, tokens):
    """What may follow: None for anything."""
    for token in tokens:
        assert constraint.allows(np.array([token]))[0]
        constraint.accept(token)
    allowed = constraint.allows(None).nonzero()[0].tolist()
    return None if constraint.free else b"".join(sorted(map(tokenizer.piece, allowed))).decode()


@pytest.mark.parametrize(
    ("thinking", "text", "following"),
    [
        (False, "Some <cal", None),
        (False, "Some <call>", "0123456789"),
        (False, "Some <call>1</ca", "l"),
        (True, "Use <call>", None),
        (True, "Use <call></think>", None),
        (True, "Use <call></think>So <call>", "0123456789"),
        (False, "\n<think>Use <call>", None),
        (False, "<think>Use <call></think><call>", "0123456789"),
        (False, "No <think> <call>", "0123456789"),
    ],
)
def test_a_trigger_counts_outside_reasoning(tokenizer, thinking, text, following):
    grammar = Grammar(CALL, "calls", trigger_patterns=("<call>",))
    constraint = constrain(
        tokenizer, grammar, tags=ReasoningTags("<think>", "</think>"), thinking=thinking
    )
    assert next_after(constraint, tokenizer, tokenizer.encode(text)) == following


@pytest.mark.parametrize(
    ("pieces", "following"),
    [
        (['é"<ca', "ll>1<"], "/"),
        ([b"\xc3", b"\xa9<ca", "ll>1<"], "/"),
        (["<ca", "ll>x"], None),
        (["<ca", "ll>x", " <c", "all>1<"], "/"),
    ],
)
def test_tokens_that_straddle_a_trigger(load, tmp_path, pieces, following):
    tokenizer = engine_of(load(tiny.scripted_model(tmp_path / "m.gguf", pieces))).tokenizer
    ids = {tokenizer.piece(token): token for token in range(tokenizer.size)}
    tokens = [ids[piece if isinstance(piece, bytes) else piece.encode()] for piece in pieces]
    constraint = constrain(tokenizer, Grammar(CALL, "calls", trigger_patterns=("<call>",)))
    assert next_after(constraint, tokenizer, tokens) == following


def test_a_token_or_a_group_may_be_the_trigger(tokenizer):
    by_token = Grammar(CALL, "calls", trigger_tokens=tuple(tokenizer.encode("<")))
    assert next_after(constrain(tokenizer, by_token), tokenizer, tokenizer.encode("So <")) == "c"
    by_group = Grammar(CALL, "calls", trigger_patterns=("now (<)",))
    tokens = tokenizer.encode("< now <")
    assert next_after(constrain(tokenizer, by_group), tokenizer, tokens) == "c"


@pytest.mark.parametrize(
    "grammar",
    [
        'root ::= "a"{1,3000} !<[9]>',
        'root ::= "a"{1,12345678901} "b"',
        'root ::= ("a" | <[9]>){ 0 , 2001 } !<[9]>',
    ],
)
def test_a_long_repetition_is_never_read_as_endless(model, grammar):
    with pytest.raises(localspec.GrammarError):
        model.chat("Hi", grammar=grammar)


def test_a_bound_inside_a_literal_is_no_bound(matches):
    assert matches("{1,3000}b", grammar='root ::= "{1,3000}" !<[9]> # {1,3000}')


@pytest.mark.parametrize("change", ["moved", "replaced"])
@pytest.mark.parametrize(
    "options",
    [
        {"grammar": 'root ::= "Yes" "!"'},
        {"json_schema": {"const": "Yes"}},
        {"tools": [{"name": "Yes"}], "tool_choice": "required", "parallel_tool_calls": False},
    ],
    ids=["grammar", "schema", "tools"],
)
@changes_a_loaded_file
def test_a_grammar_does_not_read_the_models_file_again(load, tmp_path, change, options):
    path, other = tmp_path / "m.gguf", tmp_path / "other.gguf"
    model = load(tiny.scripted_model(path, ["No", "Yes"], context=2000))
    if change == "moved":
        path.rename(other)
    else:
        tiny.scripted_model(other, ["Yes", "No"], context=2000).replace(path)
    matcher.process.stop()
    reply = model.chat("Hi", **options)
    assert (reply.text().strip('"!') or reply.tool_calls[0].name) == "Yes"


@pytest.mark.parametrize("grammar", ['root ::= "A" <|im_start|>', 'start: "A" <|im_start|>'])
def test_tokens_with_the_same_bytes_are_alike(load, tmp_path, grammar):
    """As in SentencePiece's vocabularies, which have a token for each byte besides."""
    tokens = tiny.vocabulary([("<0x41>", 6)], padding=1)
    tokenizer = engine_of(load(tiny.random_model(tmp_path / "m.gguf", tokens=tokens))).tokenizer
    constraint = constrain(tokenizer, Grammar(grammar))
    assert constraint.allows(None).nonzero()[0].tolist() == [tiny.byte_token("A"), len(tokens) - 2]
    assert next_after(constraint, tokenizer, [len(tokens) - 2]) == "<|im_start|>"
