"""What a chat template writes for a turn is parsed back into that turn, whole or token by token."""

import json
from datetime import datetime
from itertools import pairwise

import pytest

import chat_templates
import tiny
from ftswift.arguments.inference import SamplingOptions
from ftswift.data.conversation import Conversation
from ftswift.data.preprocessor import Preprocessor
from ftswift.data.templates.chat_template import BUILT_IN_TEMPLATES, ChatTemplate
from ftswift.data.templates.encoder import ChatEncoder
from ftswift.generation.generator import Generator
from ftswift.generation.replies import ReplyParser

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "", "parameters": PARAMETERS}}]
QUESTION = {"role": "user", "content": "Rain?"}
TEMPLATES = vars(chat_templates) | {
    "chatml": BUILT_IN_TEMPLATES["chatml"],
    "TAGS": BUILT_IN_TEMPLATES["chatml"].replace(
        "{{ '<tool_call>' + call.function | tojson + '</tool_call>' }}",
        "{{ '<tool_call>\n<function=' + call.function.name + '>\n' }}{% for k, v in call.function.arguments.items() %}"
        "{{ '<parameter=' + k + '>\n' ~ v ~ '\n</parameter>\n' }}{% endfor %}{{ '</function>\n</tool_call>' }}",
    ),
}


def call(**arguments):
    return {"type": "function", "function": {"name": "weather", "arguments": json.dumps(arguments, ensure_ascii=False)}}


def reading(name, tools=(), thinking=None):
    """Returns a parser, and the template's encoder. A turn's calls may have any tools, whatever the prompt shows."""
    model, tokenizer = tiny.model("llama"), tiny.tokenizer(TEMPLATES[name])
    encoder = ChatEncoder(ChatTemplate(tokenizer, datetime.now(), thinking), False)
    preprocessor = Preprocessor(model.config, tokenizer, "auto", encoder, len(tokenizer))
    generator = Generator(model, preprocessor, SamplingOptions(), None)
    return ReplyParser(generator, generator.request(Conversation((QUESTION,), "?")), tools), encoder


def parsed(parser, encoder, text, stops=()):
    ids = encoder.template.tokenizer.encode(text, add_special_tokens=False)
    steps = [parser.parse(ids[:end], is_final=False, stops=stops) for end in range(len(ids) + 1)]
    for before, after in pairwise([*steps, reply := parser.parse(ids, stops=stops)]):
        assert after.content.startswith(before.content) and after.reasoning.startswith(before.reasoning)
    message = reply.as_message()
    assert all(each.pop("id").startswith("call_") for each in message.get("tool_calls", ()))
    return message


def written(encoder, turn, tools=()):
    """What the template has after the generation prompt."""
    prompt = encoder.template.render([QUESTION], tools, add_generation_prompt=True)
    text = encoder.template.render([QUESTION, turn], tools)
    assert text.startswith(prompt)
    return text[len(prompt) :]


@pytest.mark.parametrize("name", ["QWEN3", "ALWAYS_THINKS", "PARTS", "CHANNELS"])
@pytest.mark.parametrize("thought", [{}, {"reasoning_content": "Clouds <, so…"}], ids=["plain", "thought"])
def test_reasoning_and_answer_come_apart(name, thought):
    parser, encoder = reading(name)
    turn = {"role": "assistant", "content": "Yes, 雨 <b>"} | thought
    assert parsed(parser, encoder, written(encoder, turn)) == turn


@pytest.mark.parametrize(
    "name", ["chatml", "TAGS", "CHATML_TOOLS", "LLAMA3_TOOLS", "MISTRAL_TOOLS", "QWEN3_TOOLS", "PARTS", "CHANNELS"]
)
def test_calls_are_parsed_in_each_templates_form(name):
    parser, encoder = reading(name, TOOLS)
    calls = [call(city="007", days=2), call(city="Köln")][: 1 if name == "LLAMA3_TOOLS" else 2]
    turn = {"role": "assistant", "content": None, "tool_calls": calls}
    answer = {"role": "assistant", "content": "we #1 {x} <tool"}

    assert parsed(parser, encoder, written(encoder, turn, TOOLS)) == turn
    assert parsed(parser, encoder, written(encoder, answer, TOOLS)) == answer
    if name in ("QWEN3_TOOLS", "PARTS", "CHANNELS"):
        turn |= {"reasoning_content": "Look it up."}
    if name not in ("LLAMA3_TOOLS", "CHANNELS"):
        turn |= {"content": "One moment."}
    assert parsed(parser, encoder, written(encoder, turn, TOOLS)) == turn


@pytest.mark.parametrize(
    "text",
    [
        '<tool_call>{"name": "weather", "arguments": {"ci',
        '<tool_call>{"name": "other", "arguments": {}}</tool_call>',
        '<tool_call>{"name": "weather", "arguments": {}}</tool_call><tool_call>{"name": "wea',
        '<tool_call>{"name": "weather", "arguments": {}}</tool_call><tool_call>{"name": "other", "arguments": {}}',
        'Write {"name": "weather", "arguments": {}} for that.',
    ],
)
def test_what_is_no_whole_call_to_a_listed_tool_stays_text(text):
    assert parsed(*reading("chatml", TOOLS), text) == {"role": "assistant", "content": text}


def test_a_thought_that_is_cut_off_is_no_answer_and_a_stop_is_never_streamed():
    assert parsed(*reading("ALWAYS_THINKS"), "Hm") == {"role": "assistant", "content": "", "reasoning_content": "Hm"}
    assert parsed(*reading("QWEN3", thinking=False), "Hm")["content"] == "Hm"
    assert parsed(*reading("CHATML"), "a END. b END\n", stops=["END\n"])["content"] == "a END. b"
