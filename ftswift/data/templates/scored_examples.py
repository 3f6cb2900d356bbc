"""Tokenizes rows for a sequence classifier or a reward model, as a user of the stock model would."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from typing_extensions import override

from ftswift.arguments.task import MULTI_LABEL, ClassifierHead
from ftswift.data.bad_rows import BadRowError
from ftswift.data.constants import IGNORE_INDEX
from ftswift.data.conversation import Conversation
from ftswift.data.templates.chat_template import ChatTemplateError
from ftswift.data.templates.encoder import Example
from ftswift.data.templates.label_masking import TEMPLATE_ADVICE, BuildResult
from ftswift.data.templates.pair_examples import PairBuilder


@dataclass(frozen=True, kw_only=True)
class ScoredBuilder(PairBuilder):
    """Makes examples whose one label marks the token that is scored, which is the last that is no padding."""

    head: ClassifierHead
    pad_token_id: int
    has_chat_template: bool

    @override
    def _build_sides(self, sides: Sequence[Conversation]) -> BuildResult:
        result = BuildResult()
        for side in sides:
            try:
                result.examples += filter(None, [self.encode(side, result.adjustments)])
            except BadRowError as error:
                result.bad_rows.append((side.origin, str(error)))
        return result

    @override
    def _join(self, row: Conversation, sides: BuildResult) -> list[Example]:
        if row.rejected is not None:
            return super()._join(row, sides)
        for example in sides.examples:
            example["columns"] = row.columns | {"label": target_of(row, self.head)}
        return sides.examples

    @override
    def _columns(self, row: Conversation) -> dict[str, object]:
        return {"margin": row.extras.get("margin", 0.0)}

    def encode(self, row: Conversation, adjustments: Counter[str]) -> Example | None:
        """Tokenizes one text or conversation, and returns None if it is dropped as too long."""
        if row.images:
            raise BadRowError("the row has an image, and a sequence classifier reads only text")
        is_plain = row.text is not None or not self.has_chat_template
        encoded = self._tokenizer(
            self._plain_text(row) if is_plain else self._render_chat(row),
            add_special_tokens=is_plain,
            return_special_tokens_mask=True,
            verbose=False,
        )
        ids, is_added = encoded["input_ids"], encoded["special_tokens_mask"]
        if len(ids) > (self.lengths.max_length or len(ids)):
            if (fitted := self._fit(Example(input_ids=ids, labels=ids), adjustments)) is None:
                return None
            whole, ids = ids, fitted["input_ids"]
            for edge in (0, -1):  # an encoder needs its [CLS] and [SEP]
                ids[edge] = whole[edge] if is_plain and is_added[edge] else ids[edge]
        if not ids:
            raise BadRowError("the tokenizer makes no token of the row's text; fill it in or remove the row")
        scored = max((at for at, token in enumerate(ids) if token != self.pad_token_id), default=0)
        return Example(input_ids=ids, labels=[0 if at == scored else IGNORE_INDEX for at in range(len(ids))])

    def _plain_text(self, row: Conversation) -> str:
        if row.tools or any("tool_calls" in message for message in row.messages):
            raise BadRowError("the row has tools, which only a chat template can show; add --template_type chatml")
        return row.text or "\n".join(message["content"] for message in row.messages)

    def _render_chat(self, row: Conversation) -> str:
        try:
            self._renderer.check(row)
            is_question = row.messages[-1]["role"] != "assistant"
            return self.encoder.template.render(row.messages, row.tools, add_generation_prompt=is_question)
        except ChatTemplateError as error:
            raise BadRowError(f"{error}; {TEMPLATE_ADVICE}") from error


def target_of(row: Conversation, head: ClassifierHead) -> object:
    """Returns a row's label as its loss takes it."""
    label = row.extras["label"]
    return [float(each in label) for each in range(head.num_labels)] if head.problem_type == MULTI_LABEL else label
