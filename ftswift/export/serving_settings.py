"""How an exported model must be prompted and stopped, to answer as it was trained."""

import logging
from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, Self

from ftswift.data.images.processor import BOUNDARY_TOKENS, VisionProcessor
from ftswift.data.preprocessor import load_config, load_tokenizer, load_vision
from ftswift.data.templates.chat_template import ChatTemplate, ChatTemplateError
from ftswift.data.templates.encoder import ChatEncoder
from ftswift.data.templates.serving_defaults import remove_serving_defaults, with_serving_defaults
from ftswift.models.source import ModelSource
from ftswift.models.vision.parts import is_vision_language_model
from ftswift.storage import foreign_adapters
from ftswift.storage.file_names import RECORD_FILE
from ftswift.storage.lookup import Checkpoint
from ftswift.storage.run_record import RunRecord

logger = logging.getLogger(__name__)

PROBE = "What is the capital of France, and how far is it from the sea?", "Paris, about 150 km."
LONGEST_PROBE = 96


@dataclass(frozen=True)
class ServingSettings:
    """The tokenizer, chat template, system prompt and stop token that an exported model must be served with."""

    config: Any
    tokenizer: Any
    record: RunRecord | None
    system: str | None
    vision: VisionProcessor | None
    """The processor of an ftswift run. Another adapter's processor is only copied."""
    template: ChatTemplate | None
    end_of_turn: str | None = None
    end_of_turn_id: int | None = None
    """None also if the end of a turn is several tokens."""
    built_in: Collection[str] = ()
    """Those of `system` and `enable_thinking` that the template now supplies."""

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, source: ModelSource) -> Self:
        """Reads the settings of a checkpoint, and builds its system prompt and thinking mode into the chat template."""
        config, tokenizer, record = load_config(source), load_tokenizer(source, checkpoint.folder), checkpoint.record
        system = checkpoint.system
        if record is None and (named := foreign_adapters.read_template_name(checkpoint.folder)):
            logger.warning(
                "The adapter was trained with ms-swift's template %r. Check that the tokenizer's agrees.", named
            )
        vision = load_vision(source, config, tokenizer, record.images)[0] if record and record.images else None
        if source.head and record and record.template_type == "default-generation":
            tokenizer.chat_template = None  # it was trained on plain text
        if not tokenizer.chat_template:
            return cls(config, tokenizer, record, system, vision, None)
        date, thinking = (record.date, record.enable_thinking) if record else (datetime.now(), None)
        image_text = "" if is_vision_language_model(config) else None  # no image is shown here
        if not checkpoint.is_adapter:
            remove_serving_defaults(tokenizer, system, thinking)
        tokenizer.chat_template, built_in = with_serving_defaults(
            ChatTemplate(tokenizer, date, thinking, image_text), system
        )
        template = ChatTemplate(tokenizer, date, thinking, image_text)
        encoder = ChatEncoder(template, config.is_encoder_decoder)
        try:
            end_ids = encoder.end_of_turn_ids
        except ChatTemplateError as error:
            logger.warning("The end-of-turn token is unknown, since %s. The base's stop tokens are kept.", error)
            return cls(config, tokenizer, record, system, vision, None, built_in=built_in)
        end_of_turn = encoder.answers.end_of_turn if end_ids else None
        end_of_turn_id = end_ids[0] if len(end_ids) == 1 else None
        return cls(config, tokenizer, record, system, vision, template, end_of_turn, end_of_turn_id, built_in)

    @property
    def gguf_template(self) -> str | None:
        """The chat template for a GGUF file. llama.cpp turns thinking on unasked, which a default cannot undo."""
        if self.template is None:
            return None
        is_off = self.template.enable_thinking is False
        return "{% set enable_thinking = false %}\n" * is_off + self.tokenizer.get_chat_template()

    def probe_ids(self) -> list[int]:
        """Returns the token ids of a short chat, on which a merge is verified."""
        exchange = [{"role": role, "content": text} for role, text in zip(("user", "assistant"), PROBE, strict=True)]
        text = self.template.render(exchange) if self.template else " ".join(PROBE)
        return self.tokenizer.encode(text, add_special_tokens=self.template is None)[-LONGEST_PROBE:]

    def report_what_callers_must_pass(self, target: Path) -> None:
        """Logs what the chat template supplies, and warns of what a caller outside ftswift must pass itself."""
        needs = []
        if "system" in self.built_in:
            logger.info("The chat template gives the run's system prompt to a chat that has none.")
        elif self.system:
            where = f'"system" under "ftswift" in {target / RECORD_FILE}' if self.record else repr(self.system)
            needs.append(f"the system prompt it was trained with ({where})")
        if self.record and self.record.enable_thinking is not None and "enable_thinking" not in self.built_in:
            needs.append(f"enable_thinking={self.record.enable_thinking}")
        if self.end_of_turn and self.end_of_turn_id is None:
            needs.append(f"the stop string {self.end_of_turn!r}")
        if self.vision and self.vision.settings.use_im_start_end:
            needs.append(f"{' and '.join(BOUNDARY_TOKENS)} around each image")
        if needs:
            logger.warning("Outside ftswift, give this model %s.", " and ".join(needs))
