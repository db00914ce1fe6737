"""Python on Windows takes text for the system's code page, unless it is told the encoding."""

import ast

from scripts.source import ROOT

FOLDERS = ("localspec", "tui", "model_registry", "scripts")
# The place of the encoding among a method's arguments.
METHODS = {"read_text": 0, "write_text": 1}


def lacks_encoding(call):
    keywords = {keyword.arg for keyword in call.keywords}
    words = [each.value for each in call.args if isinstance(each, ast.Constant)]
    modes = [word for word in words if isinstance(word, str) and set(word) <= set("rwaxbt+")]
    match call.func:
        case _ if "encoding" in keywords:
            return False
        case ast.Attribute(attr=name) if name in METHODS:
            return len(call.args) <= METHODS[name]
        case ast.Name(id="open") | ast.Attribute(attr="fdopen"):
            return not any("b" in mode for mode in modes)
        case ast.Attribute(attr="open" | "TemporaryFile" | "NamedTemporaryFile"):
            return any("b" not in mode for mode in modes)
        case ast.Attribute(value=ast.Name(id="subprocess")):
            return bool(keywords & {"text", "errors"})
    return False


def faults(code):
    calls = (node for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Call))
    return [call.lineno for call in calls if lacks_encoding(call)]


def test_all_text_is_read_and_written_in_a_stated_encoding():
    assert faults("a.read_text()\nopen(a)\na.open('w')\nsubprocess.run(text=True)") == [1, 2, 3, 4]
    paths = [path for folder in FOLDERS for path in (ROOT / folder).rglob("*.py")]
    assert [f"{path}:{line}" for path in paths for line in faults(path.read_bytes())] == []
