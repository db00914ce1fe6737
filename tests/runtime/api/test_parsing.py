import pydantic
import pytest

import localspec
from tests.support import tiny
from tests.support.calling import calling_model


class City(pydantic.BaseModel):
    name: str


class Capital(City):
    @pydantic.field_validator("name")
    @classmethod
    def is_capital(cls, name):
        raise ValueError(f"{name} is no capital")


@pytest.fixture
def model(load, tmp_path):
    return load(tiny.scripted_model(tmp_path / "m.gguf", ['{"name"', ': "Évora', '"}']))


def test_a_reply_prints_as_its_text(model):
    assert f"{model.chat('Hi')}" == str(model.complete("Hi")) == '{"name": "Évora"}'


def test_the_object_is_of_the_schemas_kind(model):
    assert model.chat("Hi", json_schema=City).parsed == City(name="Évora")
    assert model.conversation(json_schema=City).send("Hi").parsed == City(name="Évora")
    assert model.complete("Hi", json_schema=City.model_json_schema()).parsed == {"name": "Évora"}


def test_what_gives_no_object_says_why(model):
    with pytest.raises(localspec.OptionError, match="json_schema"):
        _ = model.chat("Hi").parsed
    with pytest.raises(localspec.ParseError, match="Évora is no capital"):
        _ = model.chat("Hi", json_schema=Capital).parsed
    with pytest.raises(localspec.ParseError, match="does not fit"):
        _ = model.chat("Hi", json_schema={"type": "object"}, stop="vora").parsed
    (cancelled := model.chat("Hi", json_schema=City)).cancel()
    with pytest.raises(localspec.ParseError, match="cancelled"):
        _ = cancelled.parsed


def test_the_valid_start_of_an_answer_is_not_taken_for_it(load, tmp_path):
    model = load(tiny.scripted_model(tmp_path / "m.gguf", ["12", "34"]))
    assert model.chat("Hi", json_schema={"type": "integer"}).parsed == 1234
    with pytest.raises(localspec.ParseError, match="max_tokens"):
        _ = model.chat("Hi", json_schema={"type": "integer"}, max_tokens=1).parsed


def test_a_call_is_not_an_answer(load, tmp_path):
    def add(a: int, b: int): ...

    reply = load(calling_model(tmp_path / "m.gguf")).chat("Add", tools=[add], json_schema=City)
    with pytest.raises(localspec.ParseError, match="calls a tool"):
        _ = reply.parsed
