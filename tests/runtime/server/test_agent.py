"""An agent of Pydantic AI, with a tool and a typed result, over the strict official client."""

import httpx2
import openai
import pytest
from pydantic import BaseModel

from tests.support import tiny
from tests.support.clients import STRICT
from tests.support.serving import TEMPLATE

FORECAST = '{"city": "Oslo", "degrees": 21}'
CALL = ["<tool_call>", '\n{"name": "weather", "arguments": {"city": "Oslo"}}\n', "</tool_call>"]
# What the model writes after the tool's result. No piece may come twice.
ANSWERS = {
    "tool": ["<tool_", f'call>\n{{"name": "final_result", "arguments": {FORECAST}}}\n</tool_call>'],
    "native": [FORECAST],
}


class Forecast(BaseModel):
    city: str
    degrees: int


@pytest.fixture(scope="module", params=ANSWERS)
def served(shared, request):
    """How the result is given, and a server whose model gives it so."""
    pieces = [*CALL, "<|eot_id|>", "~", *ANSWERS[request.param]]
    options = {"special": {"<|eot_id|>": 3}, "template": TEMPLATE, "context": 2048}
    name = f"forecaster-{request.param}.gguf"
    return request.param, shared(lambda at: tiny.scripted_model(at / name, pieces, **options))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", ["chat", "responses", "stored responses"])
async def test_an_agent_calls_a_tool_and_gives_a_typed_result(served, api, stream, asked):
    # These are slow to import, which every process of a test run would otherwise do.
    from pydantic_ai import Agent, NativeOutput
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    (mode, http), cities = served, []

    def weather(city: str) -> str:
        """The weather in a city."""
        cities.append(city)
        return "21 degrees"

    async with httpx2.AsyncClient(timeout=120, trust_env=False, verify=False) as transport:
        client = openai.AsyncOpenAI(
            base_url=http.base_url.join("/v1"), http_client=transport, **STRICT
        )
        kind = OpenAIChatModel if api == "chat" else OpenAIResponsesModel
        agent = Agent(
            kind("any", provider=OpenAIProvider(openai_client=client)),
            output_type=NativeOutput(Forecast) if mode == "native" else Forecast,
            tools=[weather],
            model_settings={"openai_previous_response_id": "auto"} if "stored" in api else None,
        )
        if stream:
            async with agent.run_stream("How warm is Oslo?") as run:
                output = await run.get_output()
        else:
            output = (await agent.run("How warm is Oslo?")).output
    assert (output, cities) == (Forecast(city="Oslo", degrees=21), ["Oslo"])
    question, reply, result = asked[-1]["prompt"]
    assert (question["content"], result["content"]) == ("How warm is Oslo?", "21 degrees")
    assert [call["id"] for call in reply["tool_calls"]] == [result["tool_call_id"]]
