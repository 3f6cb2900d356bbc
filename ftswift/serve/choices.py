"""Writes a job's progress as one of a response's choices, whole or as the pieces of a stream."""

from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cache
from typing import Any

from ftswift.generation.jobs import Job, TokenScores
from ftswift.generation.replies import Reply, ReplyParser
from ftswift.serve.prompts import Order
from ftswift.serve.schema import ChatBody

LEAST_LOGPROB = -9999.0
"""OpenAI's stand-in for minus infinity, which JSON lacks."""
CONTEXT_TOKENS = 4
"""Of the prompt. A decoder may drop the space that begins a text."""


class Choice(ABC):
    """One completion of a request."""

    def __init__(self, order: Order, index: int, job: Job) -> None:
        self.job, self.is_sent = job, False
        self._order, self._index = order, index
        self._tokenizer = job.generator.preprocessor.tokenizer
        self._tokens_sent = 0

    @abstractmethod
    def take(self) -> dict[str, Any] | None:
        """Returns what has been generated since the last call, or None if nothing has."""

    def _progress(self) -> tuple[list[int], bool]:
        is_done = self.job.is_done  # first, since the job runs on in another thread
        return self.job.ids[:], is_done

    def _new_scores(self, ids: list[int]) -> list[tuple[int, TokenScores]]:
        """Returns the tokens not yet sent, each with its scores, but for the one that ends the turn."""
        start, self._tokens_sent = self._tokens_sent, len(ids)
        scored = zip(ids[start:], self.job.scores[start:], strict=False)
        return [(token, scores) for token, scores in scored if token not in self.job.generator.stop_ids]

    def _token_text(self, token: int) -> str:
        anchor = self._tokenizer.encode("a", add_special_tokens=False)
        return _decode_after(self._tokenizer, anchor, [token])


class ChatChoice(Choice):
    """An assistant's message."""

    def __init__(self, order: Order, index: int, job: Job) -> None:
        super().__init__(order, index, job)
        self._parser = ReplyParser(job.generator, job.request, order.tools)
        self._sent: Reply | None = None

    def take(self) -> dict[str, Any] | None:
        """Returns a `delta` for a stream, and otherwise the `message`."""
        (ids, is_done), body = self._progress(), self._order.body
        assert isinstance(body, ChatBody)
        reply = self._parser.parse(ids, is_final=is_done, stops=body.stop)
        reply = reply if body.parallel_tool_calls else replace(reply, tool_calls=reply.tool_calls[:1])
        change = {"delta": self._delta(reply)} if body.stream else {"message": reply.as_message()}
        if not (is_done or change["delta"]):
            return None
        self.is_sent, reason = is_done, self.job.completion().finish_reason if is_done else None
        entries = [
            self._entry(token, scores.logprob) | {"top_logprobs": [self._entry(*each) for each in scores.top]}
            for token, scores in self._new_scores(ids)
        ]
        return {
            "index": self._index,
            **change,
            "logprobs": {"content": entries} if body.logprobs else None,
            "finish_reason": "tool_calls" if reply.tool_calls and reason == "stop" else reason,
        }

    def _delta(self, reply: Reply) -> dict[str, Any]:
        sent = self._sent or Reply()
        parts = {
            "reasoning_content": reply.reasoning[len(sent.reasoning) :],
            "content": reply.content[len(sent.content) :],
            "tool_calls": [{"index": index, **call} for index, call in enumerate(reply.tool_calls)],
        }
        opening = {} if self._sent else {"role": "assistant", "content": ""}
        self._sent = Reply(max(sent.content, reply.content, key=len), max(sent.reasoning, reply.reasoning, key=len))
        return opening | {key: part for key, part in parts.items() if part}

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        text = self._token_text(token)
        return {"token": text, "logprob": _finite(logprob), "bytes": _token_bytes(self._tokenizer, token, text)}


class TextChoice(Choice):
    """A prompt's continuation, with its white space."""

    def __init__(self, order: Order, index: int, job: Job) -> None:
        super().__init__(order, index, job)
        self._characters_sent = self._offset = 0

    def take(self) -> dict[str, Any] | None:
        """Returns the new `text`."""
        (ids, is_done), generator, request = self._progress(), self.job.generator, self.job.request
        context = [] if generator.preprocessor.encoder.is_encoder_decoder else request.prompt_ids[-CONTEXT_TOKENS:]
        text = _decode_after(self._tokenizer, list(context), generator.shown_ids(ids))
        text = generator.cut_at_stop(text, request.sampling, self._order.body.stop, is_final=is_done)
        text = text[self._characters_sent :]
        if not (is_done or text):
            return None
        self.is_sent = is_done
        self._characters_sent += len(text)
        return {
            "index": self._index,
            "text": text,
            "logprobs": self._logprobs(ids) if request.logprobs else None,
            "finish_reason": self.job.completion().finish_reason if is_done else None,
        }

    def _logprobs(self, ids: list[int]) -> dict[str, Any]:
        scored = self._new_scores(ids)
        tokens, offsets = [self._token_text(token) for token, _ in scored], []
        for token in tokens:
            offsets.append(self._offset)
            self._offset += len(token)
        return {
            "tokens": tokens,
            "token_logprobs": [_finite(scores.logprob) for _, scores in scored],
            "top_logprobs": [
                {self._token_text(token): _finite(logprob) for token, logprob in reversed(scores.top)}
                for _, scores in scored
            ],
            "text_offset": offsets,
        }


def _decode_after(tokenizer: Any, context: list[int], ids: list[int]) -> str:
    before, text = tokenizer.decode(context), tokenizer.decode(context + ids)
    return text[len(before) :] if text.startswith(before) else tokenizer.decode(ids)


def _finite(logprob: float) -> float:
    return logprob if logprob > LEAST_LOGPROB else LEAST_LOGPROB


def _token_bytes(tokenizer: Any, token: int, text: str) -> list[int] | None:
    """A token that holds a part of a character has its bytes only in its name in the vocabulary."""
    if "\ufffd" not in text:
        return list(text.encode())
    name = tokenizer.convert_ids_to_tokens(token)
    if len(name) == 6 and name.startswith("<0x"):
        return [int(name[3:5], 16)]
    table = _byte_level_alphabet()
    return [table[character] for character in name] if set(name) <= table.keys() else None


@cache
def _byte_level_alphabet() -> dict[str, int]:
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    return {character: byte for byte, character in bytes_to_unicode().items()}
