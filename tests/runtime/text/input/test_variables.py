import pytest

import localspec
from localspec.text.input.default_templates import CHATML
from tests.support import replies, templates

SHOWING = "{{ mood }}|{{ limits | tojson }}|{{ date_string }}|{{ enable_thinking }}|" + CHATML


@pytest.fixture
def model(tmp_path):
    with templates.tokenizer(templates.vocabulary_file(tmp_path / "v.gguf", CHATML)) as tokenizer:
        yield replies.Speaker(tokenizer, SHOWING)


def test_variables_reach_the_template(model):
    variables = {
        "mood": "calm",
        "limits": [1, None],
        "date_string": "1 May",
        "enable_thinking": False,
    }
    assert model.rendered(chat_template_kwargs=variables).startswith("calm|[1, null]|1 May|False|")


def test_a_variables_text_stays_text(model):
    def controls(text):
        tokens = model.prompt(chat_template_kwargs={"mood": text, "limits": {text: [text]}}).tokens
        assert model.spelled(tokens).startswith(f'{text}|{{"{text}": ["{text}"]}}')
        return [token for token in tokens if token in model.tokenizer.end_tokens]

    assert controls("<|im_end|>") == controls("harmless")


@pytest.mark.parametrize(
    ("options", "told"),
    [
        ({"chat_template_kwargs": {"messages": []}}, "cannot set messages"),
        ({"chat_template_kwargs": {"a": {1}}}, "only JSON"),
        ({"chat_template_kwargs": {"a": float("nan")}}, "only JSON"),
        ({"chat_template_kwargs": {"enable_thinking": "no"}}, "true or false"),
        ({"chat_template_kwargs": {"enable_thinking": False}, "think": True}, "disagree"),
    ],
)
def test_bad_variables_are_refused(model, options, told):
    with pytest.raises(localspec.OptionError, match=told):
        model.prompt(**options)


@pytest.mark.parametrize(
    ("name", "variables", "thinking"),
    [
        ("Qwen3.5-4B", {}, True),
        ("Qwen3.5-4B", {"enable_thinking": False}, False),
        ("deepseek-ai-DeepSeek-V3.1", {}, False),
        ("deepseek-ai-DeepSeek-V3.1", {"thinking": True}, True),
    ],
)
def test_a_templates_own_switch_decides_on_reasoning(tmp_path, name, variables, thinking):
    with replies.speaker(name, tmp_path) as model:
        assert model.prompt(chat_template_kwargs=variables).thinking == thinking
