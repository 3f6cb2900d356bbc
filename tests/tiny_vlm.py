"""Tiny random vision-language models, rows for them, and the batches that transformers alone makes of those."""

import json

import numpy as np
import torch
import transformers
from PIL import Image

import tiny
from chat_templates import CHATML

KINDS = ("llava", "idefics3", "qwen2_vl", "qwen2_5_vl", "blip-2")
TOKENS = ["<image>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
TOKENS += ["<fake_token_around_image>", "<end_of_utterance>", "<global-img>"]
TOKENS += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
TOWER |= {"image_size": 16, "patch_size": 4, "initializer_range": 0.2}
# As SmolVLM's, it shows nothing of content that is a string.
IN_PARTS = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}{% for part in m.content %}"
    "{% if part.type == 'image' %}IMAGE{% elif part.type == 'text' %}{{ part.text }}{% endif %}{% endfor %}"
    "{{ '<|im_end|>\\n' }}{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"


class QwenProcessor(transformers.Qwen2VLProcessor):
    """The stock one, but for its video processor, which needs torchvision."""

    def check_argument_for_proper_class(self, name, argument):
        return None if argument is None else super().check_argument_for_proper_class(name, argument)


def processor(kind):
    tokenizer = tiny.tokenizer(CHATML if kind == "blip-2" else None)
    tokenizer.add_tokens(TOKENS, special_tokens=True)
    template = IN_PARTS.replace("IMAGE", QWEN_IMAGE if "qwen" in kind else "<image>")
    if kind == "llava":
        images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
        return transformers.LlavaProcessor(images, tokenizer, 4, "default", template, num_additional_image_tokens=1)
    if kind == "idefics3":
        images = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
        return transformers.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=template)
    if kind == "blip-2":
        images = transformers.BlipImageProcessorPil(size={"height": 16, "width": 16})
        return transformers.Blip2Processor(images, tokenizer, num_query_tokens=3)
    images = transformers.Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 64, "longest_edge": 1600})
    tokenizer.chat_template = template
    return QwenProcessor(images, tokenizer, None, template)


def _config(kind, tokenizer):
    ids = tokenizer.convert_tokens_to_ids
    text = tiny.ARCHITECTURES["qwen2"] | {"vocab_size": len(tokenizer), "model_type": "llama"}
    text |= {"bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 1}
    parts = {"text_config": text, "vision_config": dict(TOWER)}
    if kind == "llava":
        parts["vision_config"]["model_type"] = "clip_vision_model"
        return transformers.LlavaConfig(**parts, image_token_index=ids("<image>"))
    if kind == "idefics3":
        return transformers.Idefics3Config(**parts, image_token_id=ids("<image>"), scale_factor=2, pad_token_id=1)
    if kind == "blip-2":
        queries = {key: TOWER[key] for key in list(TOWER)[:4]} | {"encoder_hidden_size": 16, "initializer_range": 0.2}
        queries |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        return transformers.Blip2Config(
            **parts, qformer_config=queries, num_query_tokens=3, image_token_index=ids("<image>")
        )
    del text["model_type"]
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    tower = {"depth": 2, "num_heads": 2, "patch_size": 4, "initializer_range": 0.2}
    if kind == "qwen2_vl":
        tower |= {"embed_dim": 16, "hidden_size": 32}
    else:
        tower |= {"hidden_size": 16, "intermediate_size": 24, "out_hidden_size": 32}
        tower |= {"window_size": 16, "fullatt_block_indexes": [1]}
    marks = {"image_token_id": "<|image_pad|>", "video_token_id": "<|video_pad|>"}
    marks |= {"vision_start_token_id": "<|vision_start|>", "vision_end_token_id": "<|vision_end|>"}
    marks = {name: ids(token) for name, token in marks.items()}
    return transformers.AutoConfig.for_model(kind, text_config=text, vision_config=tower, **marks)


def save(folder, kind):
    torch.manual_seed(0)
    made = processor(kind)
    model = transformers.AutoModelForImageTextToText.from_config(_config(kind, made.tokenizer))
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and any(part in name for part in ("projector", "connector", "projection", "qformer")):
            weight.data.normal_(std=0.5)  # so that what an image shows moves the loss
    model.save_pretrained(folder)
    for part in (made.image_processor, made.tokenizer) if "qwen" in kind else (made,):
        part.save_pretrained(folder)
    return folder


def load(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, attn_implementation="eager")


def noise(seed, size=(24, 16)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), dtype=np.uint8))


def write_rows(folder):
    """Text, one image and several. The second and third differ only in their pixels and answers."""
    sizes = [(24, 16), (24, 16), (16, 40), (33, 33), (9, 30), (16, 16)]
    for number, size in enumerate(sizes):
        noise(number, size).save(folder / f"{number}.png")
    turns = [
        (["What colour is snow?", "white"], []),
        (["<image>Colour of the sky", "blue"], [0]),
        (["<image>Colour of the sky", "blue or white"], [1]),
        (["Is <image> like <image>?", "rose", "And <image>", "green grass"], [2, 3, 4]),
        (["Colour of coal", "black"], []),
        (["Tell me, please: <image>", "yellow"], [5]),
    ]
    rows = [
        {"messages": tiny.chat(*texts, system=tiny.SYSTEM), "images": [f"{number}.png" for number in numbers]}
        for texts, numbers in turns
    ]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "rows.jsonl"


def plain_inputs(kind, row, folder, *, as_question=False, made=None):
    """One row through the stock processor. The text is written out here, with no chat template."""
    made, messages = made or processor(kind), row["messages"][: -1 if as_question else None]
    text = "".join(f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in messages)
    text += "<|im_start|>assistant\n" * as_question
    images = [Image.open(folder / name) for name in row["images"]]
    if kind == "blip-2":  # its processor writes the tokens of one image, and its model needs pixels even for none
        text = "<image>" * 3 * len(images) + text.replace("<image>", "")
        pixels = made.image_processor(images or [noise(9)], return_tensors="pt")
        inputs = {**made.tokenizer([text], add_special_tokens=False, return_tensors="pt"), **pixels}
    else:
        text = text.replace("<image>", QWEN_IMAGE) if "qwen" in kind else text
        inputs = dict(made(text=[text], images=images or None, add_special_tokens=False, return_tensors="pt"))
    return inputs if as_question else inputs | {"labels": answer_labels(inputs["input_ids"], made.tokenizer)}


def answer_labels(input_ids, tokenizer):
    """Labels from each assistant header to the end of its turn."""
    ids = input_ids[0].tolist()
    header = tokenizer.encode("<|im_start|>assistant\n", add_special_tokens=False)
    labels = [-100] * len(ids)
    for start in range(len(header), len(ids)):
        if ids[start - len(header) : start] == header:
            end = ids.index(2, start) + 1
            labels[start:end] = ids[start:end]
    return torch.tensor([labels])


def plain_step(model, kind, data):
    """The mean loss over all rows' labels, and its gradients, from one row at a time."""
    batches = [plain_inputs(kind, row, data.parent) for row in tiny.read_lines(data.read_text())]
    counts = [int((batch["labels"] != -100).sum()) for batch in batches]
    model.train().zero_grad()
    loss = sum(model(**batch).loss * count for batch, count in zip(batches, counts, strict=True)) / sum(counts)
    loss.backward()
    return loss.item(), tiny.gradients(model)
