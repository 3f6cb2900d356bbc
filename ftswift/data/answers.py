"""Where the assistant's turns lie in a rendered conversation.

Rendering ever longer prefixes does not work: thinking templates rewrite a turn once another follows.
So the conversation is rendered once more with a placeholder for each answer. That gives the template's
own text around the answers (the *frames*), and the answers are what lies between the frames in the real
rendering.
"""

import re
from collections.abc import Sequence

from ftswift.data.conversation import Message
from ftswift.data.template import SAMPLE_QUESTION, ChatTemplate, TemplateFaultError, common_prefix_length

PLACEHOLDER = "ftswift7answer7c1f0e9d"
# A template's think block depends on the answer, so a frame is reliable only up to there.
THINK_TAG = re.compile(r"\s*<think>(\s*</think>)?\s*\Z")


def answer_spans(template: ChatTemplate, messages: Sequence[Message], text: str) -> list[tuple[int, int]]:
    """The characters of `text` to train on: each answer and its end-of-turn mark."""
    frames = _frames(template, messages)
    answers = [message["content"] for message in messages if message["role"] == "assistant"]
    if len(answers) != len(frames) - 1:
        raise TemplateFaultError(f"the chat template shows {len(frames) - 1} answers for the row's {len(answers)}")
    spans, cursor = [], 0
    for index, answer in enumerate(answers):
        start = _answer_start(template, frames[index], text, cursor)
        following = frames[index + 1]
        if index + 1 < len(answers):
            cursor = _answer_end(text, start, answer, _fixed_part(following))
        else:
            cursor = len(text) - len(following) if text.endswith(following) else -1
        if cursor < start:
            raise TemplateFaultError(f"the end of answer {index + 1} cannot be found in the chat template's output")
        spans.append((start, cursor + len(_closing(template, following))))
    return spans


def end_of_turn(template: ChatTemplate) -> str:
    """The mark that ends an answer: where generation should stop."""
    exchange = [SAMPLE_QUESTION, {"role": "assistant", "content": "!"}]
    return _closing(template, _frames(template, [*exchange, *exchange])[1]).strip()


def _frames(template: ChatTemplate, messages: Sequence[Message]) -> list[str]:
    blank = {"role": "assistant", "content": PLACEHOLDER}
    return template.render([blank if m["role"] == "assistant" else m for m in messages]).split(PLACEHOLDER)


def _fixed_part(frame: str) -> str:
    """The frame up to the end of the assistant's header, without any think block after that."""
    if THINK_TAG.search(frame[-64:]) is None:
        return frame
    return frame[: frame.rindex("<think>")]


def _answer_start(template: ChatTemplate, frame: str, text: str, cursor: int) -> int:
    if text.startswith(frame, cursor):
        return cursor + len(frame)
    fixed = _fixed_part(frame)
    if not text.startswith(fixed, cursor):
        raise TemplateFaultError("the chat template's text around an answer depends on that answer")
    # The turn has reasoning of its own. An opening tag that serving supplies is not the model's to write.
    start = cursor + len(fixed)
    _, tag, after_tag = template.generation_prompt.partition("<think>")
    return start + len(tag + after_tag) if text.startswith(tag + after_tag, start) else start


def _answer_end(text: str, start: int, answer: str, following: str) -> int:
    # An answer may quote the very text that follows it, so the answer as written is tried first.
    for written in (answer, answer.strip()):
        if text.startswith(written + following, start):
            return start + len(written)
    return text.find(following, start)


def _closing(template: ChatTemplate, frame: str) -> str:
    """The start of `frame` that ends the answer before it, and none of the next turn's header."""
    if mark := template.leading_special_token.match(frame):
        return mark.group()
    # A mark of ordinary tokens: it is what also follows a conversation's last answer.
    last = _frames(template, [SAMPLE_QUESTION, {"role": "assistant", "content": "!"}])[-1]
    shared = frame[: common_prefix_length(frame, last)]
    return shared.rstrip() or shared
