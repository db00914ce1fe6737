"""A scripted model that calls a tool, and answers in words once it has a result."""

import json

from localspec.text.input.default_templates import CHATML
from tests.support import tiny

_ANSWERED = "{% if 'tool_response>' in messages[-1].content %}<|answer|>{% endif %}"


def calling_model(path, name="add", arguments=None, answer=("It ", "is ", "five."), **options):
    """It calls in the generic format, whatever it is asked."""
    spelled = json.dumps({"a": 2, "b": 3} if arguments is None else arguments, ensure_ascii=False)
    half = len(spelled) // 2
    call = ["<tool_call>", f'\n{{"name": "{name}", ', f'"arguments": {spelled[:half]}']
    call += [f"{spelled[half:]}}}", "\n</tool_call>"]
    marks = {"<|eot_id|>": 3, "<|answer|>": 3}
    options = {"template": CHATML + _ANSWERED, "context": 4096} | options
    return tiny.scripted_model(path, [*call, *marks, *answer], special=marks, **options)
