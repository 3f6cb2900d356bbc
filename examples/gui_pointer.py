"""A GUI model: it answers with new tokens, and a pointer head picks the cell of the screen to click.

python examples/gui_pointer.py --output_dir output/gui
"""

import argparse
import random
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from PIL import Image, ImageDraw
from torch import Tensor, nn
from transformers import AutoProcessor, Idefics3ForConditionalGeneration, TrainingArguments, set_seed
from transformers.utils import ModelOutput

from ftswift import SwiftOptions, Trainer, export_main

POINTER, POINTER_END = NEW_TOKENS = ["<pointer>", "</pointer>"]
COLOURS = ("red", "green", "blue")
CELLS, CELL_EDGE = 4, 64
"""A screen is 4 x 4 cells, and each is one image token."""


@dataclass
class PointerOutput(ModelOutput):
    """The language model's output, with the pointer head's."""

    loss: Tensor | None = None
    logits: Tensor | None = None
    cell_scores: Tensor | None = None
    text_loss: Tensor | None = None
    pointer_loss: Tensor | None = None


class PointerModel(Idefics3ForConditionalGeneration):
    """The state at the pointer token attends to those of the image's tokens."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        width = config.text_config.hidden_size
        self.pointer_head = nn.Linear(width, width)
        self.post_init()

    def forward(
        self,
        input_ids: Tensor,
        labels: Tensor | None = None,
        pointer_place: Tensor | None = None,
        cell: Tensor | None = None,
        attention_mask: Tensor | None = None,
        pixel_values: Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask, "pixel_values": pixel_values}
        if pointer_place is None:
            return super().forward(**inputs, labels=labels, **kwargs)
        output = super().forward(**inputs, labels=labels, output_hidden_states=True, use_cache=False)
        states = nn.functional.normalize(output.hidden_states[-1], dim=-1)
        cells = states[input_ids == self.config.image_token_id].unflatten(0, (len(states), -1))
        query = self.pointer_head(states[torch.arange(len(states)), pointer_place])
        scores = 10 * torch.einsum("bcw,bw->bc", cells, query)
        pointer_loss = nn.functional.cross_entropy(scores.float(), cell)
        return PointerOutput(output.loss + pointer_loss, output.logits, scores, output.loss, pointer_loss)


class PointerTrainer(Trainer):
    """The two losses are logged as they are. Any other figure goes through `record`."""

    def compute_loss(self, model: Any, inputs: Any, return_outputs: bool = False, **_: Any) -> Any:
        output = model(**inputs)
        self.record(hits=(output.cell_scores.argmax(-1) == inputs["cell"]).float().mean())
        return (output.loss, output) if return_outputs else output.loss


def draw_screens(count: int, seed: int) -> list[dict[str, Any]]:
    rng, rows = random.Random(seed), []
    for _ in range(count):
        screen = Image.new("RGB", (CELLS * CELL_EDGE, CELLS * CELL_EDGE), "white")
        buttons = dict(zip(COLOURS, rng.sample(range(CELLS * CELLS), len(COLOURS)), strict=True))
        for colour, cell in buttons.items():
            left, top = cell % CELLS * CELL_EDGE, cell // CELLS * CELL_EDGE
            ImageDraw.Draw(screen).rounded_rectangle((left + 6, top + 14, left + 58, top + 50), 8, colour)
        wanted = rng.choice(COLOURS)
        rows.append({"screen": screen, "request": f"Click the {wanted} button.", "cell": buttons[wanted]})
    return rows


def collate(processor: Any, rows: list[dict[str, Any]]) -> dict[str, Tensor]:
    def text(row: dict[str, Any]) -> str:
        question = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": row["request"]}]}
        return processor.apply_chat_template([question], add_generation_prompt=True) + POINTER + POINTER_END

    images = [[row["screen"]] for row in rows]
    batch = processor(
        text=[*map(text, rows)], images=images, padding=True, add_special_tokens=False, return_tensors="pt"
    )
    ids, new_ids = batch["input_ids"], torch.tensor(processor.tokenizer.convert_tokens_to_ids(NEW_TOKENS))
    return {
        **{name: batch[name] for name in ("input_ids", "attention_mask", "pixel_values")},
        "labels": ids.masked_fill(~torch.isin(ids, new_ids), -100),
        "pointer_place": (ids == new_ids[0]).int().argmax(1),
        "cell": torch.tensor([row["cell"] for row in rows]),
    }


def build(name: str) -> tuple[Any, Any]:
    model = PointerModel.from_pretrained(name, dtype=torch.float32)
    tile = {"longest_edge": CELLS * model.config.vision_config.patch_size * model.config.scale_factor}
    one_tile = {"do_image_splitting": False, "size": tile, "max_image_size": tile, "image_seq_len": CELLS * CELLS}
    processor = AutoProcessor.from_pretrained(name, **one_tile)
    processor.tokenizer.add_tokens(NEW_TOKENS, special_tokens=True)
    if len(processor.tokenizer) > model.config.text_config.vocab_size:
        model.resize_token_embeddings(len(processor.tokenizer))
    new_ids = processor.tokenizer.convert_tokens_to_ids(NEW_TOKENS)
    adapter = LoraConfig(
        target_modules=r".*text_model.*_proj",
        modules_to_save=["pointer_head"],
        trainable_token_indices={"embed_tokens": new_ids, "lm_head": new_ids},
    )
    return get_peft_model(model, adapter), processor


def main(words: list[str] | None = None) -> PointerTrainer:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--output_dir", type=Path, default=Path("output/gui"))
    parser.add_argument("--steps", type=int, default=40)
    args = parser.parse_args(words)
    set_seed(0)
    model, processor = build(args.model)
    arguments = TrainingArguments(
        str(args.output_dir / "run"),
        per_device_train_batch_size=4,
        max_steps=args.steps,
        learning_rate=2e-4,
        logging_steps=5,
        save_steps=10,
        remove_unused_columns=False,
        prediction_loss_only=True,
    )
    trainer = PointerTrainer(
        model,
        arguments,
        partial(collate, processor),
        draw_screens(160, seed=0),
        draw_screens(16, seed=1),
        processing_class=processor,
        # Outside training, an answer should end with the pointer.
        swift_options=SwiftOptions(learning_rate_new_params=3e-3, save_eos_token=POINTER_END),
    )
    trainer.train("auto")
    print(f"Held-out clicks on the right button: {trainer.evaluate()['eval_hits']:.0%}")
    merging = ["--merge_lora", "--output_dir", str(args.output_dir / "merged"), "--overwrite_output_dir"]
    print("PointerModel.from_pretrained loads", export_main(["--ckpt_dir", arguments.output_dir, *merging]))
    return trainer


if __name__ == "__main__":
    main()
