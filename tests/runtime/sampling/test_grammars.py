import re

import numpy as np
import pytest

import localspec
from localspec.api.model import engine_of
from localspec.backend.grammars import Grammar
from localspec.options import request_options
from localspec.sampling.constraint import constraint_for
from localspec.text.encoded import EncodedPrompt
from localspec.text.reasoning import Tags
from tests.support import tiny

CALL = 'root ::= "<call>" [0-9] "</call>"'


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
        (Grammar("root ::= .*", preserved=frozenset({token})), True),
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
    grammar = Grammar(CALL, trigger_patterns=("<call>",))
    constraint = constrain(tokenizer, grammar, tags=Tags("<think>", "</think>"), thinking=thinking)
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
    constraint = constrain(tokenizer, Grammar(CALL, trigger_patterns=("<call>",)))
    assert next_after(constraint, tokenizer, tokens) == following


def test_a_token_or_a_group_may_be_the_trigger(tokenizer):
    by_token = Grammar(CALL, trigger_tokens=tuple(tokenizer.encode("<")))
    assert next_after(constrain(tokenizer, by_token), tokenizer, tokenizer.encode("So <")) == "c"
    by_group = Grammar(CALL, trigger_patterns=("now (<)",))
    tokens = tokenizer.encode("< now <")
    assert next_after(constrain(tokenizer, by_group), tokenizer, tokens) == "c"


def test_a_grammar_may_begin_in_the_prompt(tokenizer):
    grammar = Grammar(CALL, after=tuple(tokenizer.encode("<call>")))
    constraint = constrain(tokenizer, grammar, tags=Tags("<think>", "</think>"), thinking=True)
    assert next_after(constraint, tokenizer, []) == "0123456789"
