"""Tokenizes prompts for the model to complete, as inference would."""

from collections.abc import Sequence
from dataclasses import dataclass

from typing_extensions import override

from ftswift.data.bad_rows import BadRowError
from ftswift.data.constants import IGNORE_INDEX
from ftswift.data.conversation import Conversation
from ftswift.data.images import tokens
from ftswift.data.templates.chat_template import ChatTemplateError
from ftswift.data.templates.label_masking import TEMPLATE_ADVICE, BuildResult, ExampleBuilder

ROW = "row"
"""The column that holds a prompt's `messages`, and its row's other columns."""


@dataclass(frozen=True)
class PromptBuilder(ExampleBuilder):
    """Makes an example of each prompt. Its last token is labelled, only so that the example counts."""

    @override
    def build(self, conversations: Sequence[Conversation]) -> BuildResult:
        result = BuildResult()
        for index, row in enumerate(conversations):
            try:
                self._add(row, result, index)
            except ChatTemplateError as error:
                result.bad_rows.append((row.origin, f"{error}; {TEMPLATE_ADVICE}"))
            except BadRowError as error:
                result.bad_rows.append((row.origin, str(error)))
        return result

    def _add(self, row: Conversation, result: BuildResult, index: int) -> None:
        self._renderer.check(row)
        images, ids = tokens.tokenize_images(row, self.encoder), self.encoder.prompt_ids(row.messages, row.tools)
        tokens.check_image_token_count(self._tokenizer.decode(ids), len(images), self.encoder.vision)
        whole, spans = tokens.expand_image_tokens(
            ids, [IGNORE_INDEX] * (len(ids) - 1) + ids[-1:], images, self.encoder.vision
        )
        if example := self._fit(whole, result.adjustments, spans):
            example["columns"] = {ROW: row.as_row() | row.columns}
            example["columns"][ROW].pop("columns", None)
            result.examples.append(example)
        result.counts[index] = int(example is not None)
