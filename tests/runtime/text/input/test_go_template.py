"""Translated Go templates write what Go's text/template does when Ollama runs it."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from localspec.backend.chat.template import Template
from localspec.text.input.go_template import UnsupportedTemplateError, to_jinja

ROLES = {"S": "system", "u": "user", "a": "assistant"}
CHAT = [{"role": ROLES[text[0]], "content": text} for text in ("S", "u1", "a1", "u2", "u3")]
CASES = {
    "{{ .Prompt }}": "u1a1u2\n\nu3",
    "<{{ .System }}|{{ .Prompt }}|{{ .Response }}>": "<S|u1|a1><|u2\n\nu3|",
    "{{ .Prompt }}{{ if .Response }}({{ .Response }}){{ end }}.": "u1(a1).u2\n\nu3",
    "{{ .System }}{{ range .Messages }} {{- .Role -}} \n,{{ end }}": "Ssystem,user,assistant,user,",
    "{{ range $i, $m := .Messages }}{{ if eq (len (slice $.Messages $i)) 1 }}{{ $m.Role }}"
    '{{ else if eq .Role "user" "system" }}{{ $i }}{{ else }}-{{ end }}{{ end }}': "01-user",
    "{{ $x := -1 }}{{ range $i, $_ := .Messages }}{{ if lt $i 3 }}{{ $x = $i }}{{ $x := 9 }}"
    "{{ end }}{{ end }}{{ $x }}": "2",
    '{{ range .Messages }}{{ if eq .Role "system" }}{{ continue }}{{ end }}'
    '{{ if eq .Role "assistant" }}{{ break }}{{ end }}{{ .Content }}{{ end }}': "u1",
    "{{ with (index .Messages 1).Content }}{{ . }}{{ end }}{{ .Messages | len }}"
    '{{ printf "%s: %s." (or .Prompt "none") .System }}': "u14none: S.",
    "{{ if and .Messages .Tools }}{{ println .Tools }}{{ else }}no tools{{ end }}": "no tools",
    '{{ len .Messages }}{% x %}{# y #}"\\\r\n{{/* }} */}}{{ `"}}` }}{{ "\\u00e9" }} %s': (
        '4{% x %}{# y #}"\\\r\n"}}é %s'
    ),
}


@pytest.mark.parametrize("source", CASES)
def test_llama_cpp_renders_what_go_does(source):
    native = Template(to_jinja(source), "<s>", "</s>", [])
    native.bare = True
    assert native.render(CHAT) == CASES[source]


@pytest.mark.parametrize(
    "source",
    [
        *("{{ .Prompt", "{{ end }}", "{{ if .System }}", "{{ }}", "{{ (not .System }}"),
        *('{{ template "x" }}', "{{ $unknown }}", '{{ printf "%d" 1 }}', "{{ .__class__ }}"),
        "{{ if 1 }}" * 2000,
        "{{ " + "(" * 2000 + "1" + ")" * 2000 + " }}",
    ],
    ids=lambda source: source[:20],
)
def test_what_has_no_translation_is_refused(source):
    with pytest.raises(UnsupportedTemplateError):
        to_jinja(source)


WORDS = ["if", "else", "end", "range", "with", "break", "eq", "len", "not", "$x", ":=", '"a"']
WORDS += [".Messages", ".Tools", *'.,=()|"1']
ACTIONS = st.lists(st.sampled_from(WORDS), max_size=5).map(lambda w: f"{{{{ {' '.join(w)} }}}}")


@given(st.lists(ACTIONS | st.text("{}-a ", max_size=4), max_size=5).map("".join))
def test_any_text_is_translated_or_refused(source):
    try:
        translated = to_jinja(source)
    except UnsupportedTemplateError:
        return
    assert translated.count("{%- if ") == translated.count("{%- endif ")
