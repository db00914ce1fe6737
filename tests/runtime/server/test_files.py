"""Documents in each protocol's file blocks, through the official clients."""

import base64
import random

import anthropic
import openai
import pytest

from localspec.server import message_files
from localspec.server.api_error import APIError
from localspec.server.messages import file_part
from tests.support import documents
from tests.support.serving import HI

PDF = documents.pdf("Buy crème.")
READ = "a.pdf:\n```\n[Page 1]\nBuy crème.\n```"
STRICT = {"api_key": "k", "max_retries": 0, "_strict_response_validation": True}
REFUSALS = (openai.BadRequestError, anthropic.BadRequestError)


def encoded(data):
    return base64.b64encode(data).decode()


def chat(http, name, data, from_tool=False):
    file = {"filename": name, "file_data": f"data:application/pdf;base64,{data}"}
    parts = [{"type": "file", "file": file}, {"type": "text", "text": "Why?"}]
    last = {"role": "tool", "tool_call_id": "1"} if from_tool else {"role": "user"}
    client = openai.OpenAI(base_url=f"{http.base_url}/v1", http_client=http, **STRICT)
    messages = [*HI, last | {"content": parts}]
    client.chat.completions.create(model="any", messages=messages, max_tokens=1)


def respond(http, name, data, from_tool=False):
    parts = [{"type": "input_file", "filename": name, "file_data": data}]
    parts.append({"type": "input_text", "text": "Why?"})
    result = {"type": "function_call_output", "call_id": "1", "output": parts}
    items = [*HI, result if from_tool else {"role": "user", "content": parts}]
    client = openai.OpenAI(base_url=f"{http.base_url}/v1", http_client=http, **STRICT)
    return client.responses.create(model="any", input=items, max_output_tokens=1)


def message(http, name, data, from_tool=False):
    source = {"type": "base64", "media_type": "application/pdf", "data": data}
    parts = [{"type": "document", "title": name, "source": source}]
    parts.append({"type": "text", "text": "Why?"})
    result = {"type": "tool_result", "tool_use_id": "1", "content": parts}
    messages = [*HI, {"role": "user", "content": [result] if from_tool else parts}]
    client = anthropic.Anthropic(base_url=http.base_url, http_client=http, **STRICT).messages
    usage = client.create(model="any", messages=messages, max_tokens=1).usage
    counted = client.count_tokens(model="any", messages=messages).input_tokens
    assert counted == usage.input_tokens + usage.cache_read_input_tokens


in_each_protocol = pytest.mark.parametrize("send", [chat, respond, message])


@in_each_protocol
@pytest.mark.parametrize("from_tool", [False, True])
def test_a_document_s_text_reaches_the_model(agent, asked, send, from_tool):
    send(agent, "a.pdf", encoded(PDF), from_tool)
    assert asked[0]["prompt"][-1]["content"] == f"{READ}\nWhy?"


@pytest.mark.parametrize(
    ("name", "data", "text"),
    [
        ("a.docx", documents.docx(documents.paragraph("Zoë")), "```\nZoë\n```"),
        ("a.xlsx", documents.xlsx({"A": [[1]], "B": [[2]]}, ["B"]), "```\n[a.xlsx has hidden"),
        ("a.pptx", documents.presentation(), "[Slide 1]\n# Été"),
        ("a.html", b"<h1>Up</h1>", "```\n# Up\n```"),
        ("", b"Plain.", "The file:\n```\nPlain.\n```"),
    ],
    ids=range(5),
)
def test_every_format_is_read_and_the_model_gets_its_notices(agent, asked, name, data, text):
    chat(agent, name, encoded(data))
    assert text in asked[0]["prompt"][-1]["content"]


@in_each_protocol
@pytest.mark.parametrize(
    ("data", "why"),
    [
        (encoded(documents.pdf(documents.SCAN)), "a.pdf is scanned"),
        (encoded(documents.locked_pdf()), "a.pdf is locked"),
        ("a path.pdf", "a.pdf is not in base64"),
    ],
    ids=["scanned", "locked", "no base64"],
)
def test_a_user_is_told_why_a_file_is_not_read_and_an_agent_goes_on(agent, asked, send, data, why):
    with pytest.raises(REFUSALS, match=why):
        send(agent, "a.pdf", data)
    send(agent, "a.pdf", data, from_tool=True)
    note = f"[The tool gave a file, which this model cannot read. {why}"
    assert asked[0]["prompt"][-1]["content"].startswith(note)


def test_a_document_over_the_context_is_never_cut(agent, asked):
    data = encoded(documents.manual(30, {}))
    chat(agent, "a.pdf", data, from_tool=True)
    assert "a.pdf (30 pages) is larger than the context" in asked[0]["prompt"][-1]["content"]
    with pytest.raises(openai.BadRequestError) as refusal:
        chat(agent, "a.pdf", data)
    assert refusal.value.code == "context_length_exceeded"


@pytest.mark.parametrize("send", [respond, message])
def test_a_file_does_not_count_as_a_body_s_text(agent, asked, send):
    noise = b"<</Length 3500000>>stream\n%s\nendstream" % random.Random(0).randbytes(3_500_000)
    send(agent, "a.pdf", encoded(documents.pdf("Buy crème.", more=[noise])))
    assert asked[0]["prompt"][-1]["content"] == f"{READ}\nWhy?"


def test_a_stored_response_keeps_its_file(agent, asked):
    earlier = respond(agent, "a.pdf", encoded(PDF))
    client = openai.OpenAI(base_url=f"{agent.base_url}/v1", http_client=agent, **STRICT)
    client.responses.create(model="any", input="And?", previous_response_id=earlier.id)
    assert asked[1]["prompt"][1]["content"] == f"{READ}\nWhy?"


@pytest.mark.parametrize("address", ["file_id", "file_url"])
def test_a_file_is_never_fetched(agent, address):
    parts = [{"type": "input_file", address: "file-1"}]
    answer = agent.post("/v1/responses", json={"input": [{"role": "user", "content": parts}]})
    assert (answer.status_code, f"`{address}`" in answer.text) == (400, True)


@pytest.mark.parametrize(("limit", "value"), [("MAX_FILES", 1), ("MAX_BYTES", 9)])
def test_the_files_of_a_request_have_limits_together(monkeypatch, limit, value):
    monkeypatch.setattr(message_files, limit, value)
    messages = [{"role": "user", "content": [file_part("a", encoded(b"Plain."))]}]
    assert "Plain." in message_files.MessageFiles(None, bool).read(messages)[0]["content"]
    with pytest.raises(message_files.OptionError, match="Send fewer"):
        message_files.MessageFiles(None, bool).read(messages * 2)
    with pytest.raises(APIError, match="has left"):
        message_files.MessageFiles(None, lambda: True).read(messages)
