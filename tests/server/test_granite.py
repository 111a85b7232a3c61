"""A real model calls a tool through the OpenAI SDK, and uses its answer. It needs 11 GB."""

from typing import Literal

import openai
import pydantic
import pytest

from hotloop.core.revisions import commit_of
from tests.server.support import serving, user

GRANITE = "ibm-granite/granite-3.3-2b-instruct"


class GetTemperature(pydantic.BaseModel):
    """The current temperature in a city."""

    city: str
    unit: Literal["celsius", "fahrenheit"]


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_granite_calls_a_tool_and_reports_its_answer(tmp_path):
    from huggingface_hub import snapshot_download

    files = ["*.json", "*.safetensors", "*.txt"]
    folder = snapshot_download(GRANITE, revision=commit_of(GRANITE, None), allow_patterns=files)
    messages = user("How warm is it in Paris right now, in Celsius?")
    options = {"model": "granite", "temperature": 0, "max_tokens": 80, "timeout": 500}
    options["tools"] = [openai.pydantic_function_tool(GetTemperature)]
    with serving(tmp_path, folder, "--served-model-name=granite", "--max-model-len=2048") as server:
        chat = server.sdk.chat.completions
        (choice,) = chat.parse(messages=messages, **options).choices
        assert choice.finish_reason == "tool_calls"
        (call,) = choice.message.tool_calls
        assert call.function.parsed_arguments == GetTemperature(city="Paris", unit="celsius")

        answer = {"role": "tool", "tool_call_id": call.id, "content": '{"temperature": 17}'}
        with chat.stream(messages=[*messages, choice.message, answer], **options) as stream:
            (choice,) = stream.get_final_completion().choices
        assert choice.finish_reason == "stop"
        assert "17" in choice.message.content
