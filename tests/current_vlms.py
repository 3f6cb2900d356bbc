"""Tiny random models of today's vision-language architectures, with their real processor classes."""

import numpy as np
import torch
import transformers
from PIL import Image

import tiny
import tiny_vlm

KINDS = ("qwen3_vl", "qwen3_5", "qwen3_5_moe", "gemma3", "gemma4", "internvl", "mistral3", "llava_next")
WITHOUT_TORCHVISION = ("qwen3_vl", "qwen3_5", "qwen3_5_moe", "gemma3")
QWEN_MARKS = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
QWEN_MARKS |= {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"}
GEMMA_MARKS = {"image_token": "<soft>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
MARKS = {
    "gemma3": GEMMA_MARKS,
    "gemma4": GEMMA_MARKS
    | {"video_token": "<|video|>", "audio_token": "<audio>", "boa_token": "<boa>", "eoa_token": "<eoa>"},
    "internvl": {
        "context_image_token": "<context>",
        "start_image_token": "<img>",
        "end_image_token": "</img>",
        "video_token": "<clip>",
    },
    "mistral3": {"image_token": "[IMG]", "image_break_token": "[IMG_BREAK]", "image_end_token": "[IMG_END]"},
    "llava_next": {"image_token": "<image>"},
}
TOWER = tiny_vlm.TOWER
WINDOW = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"], "head_dim": 8}
ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
LINEAR = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 4}
LINEAR |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "head_dim": 32}
EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}


def tokenizer(kind):
    made, marks = tiny.tokenizer(None), MARKS.get(kind, QWEN_MARKS)
    if kind == "gemma3":  # its processor's line breaks then merge with the template's, as the real ones do
        made.add_tokens(["\n\n", "\n\n\n"])
    made = transformers.PreTrainedTokenizerFast(
        tokenizer_object=made.backend_tokenizer,
        bos_token="<s>",
        eos_token="<|im_end|>",
        pad_token="<|im_end|>",
        extra_special_tokens=marks,
    )
    image = marks.get("context_image_token") or marks["boi_token" if kind == "gemma3" else "image_token"]
    wrapped = "<|vision_start|>{}<|vision_end|>" if "qwen" in kind else "{}"
    video = "{% elif part.type == 'video' %}" + wrapped.format(marks.get("video_token", ""))
    made.chat_template = tiny_vlm.IN_PARTS.replace("IMAGE", wrapped.format(image) + video)
    return made


def _qwen_images():
    return transformers.Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 64, "longest_edge": 1600})


def processor(kind):
    t, words = transformers, tokenizer(kind)
    common = {"tokenizer": words, "chat_template": words.chat_template}
    square = {"height": 16, "width": 16}
    if "qwen" in kind:
        if not t.utils.is_torchvision_available():
            return tiny_vlm.QwenProcessor(_qwen_images(), words, None, words.chat_template)
        videos = t.Qwen3VLVideoProcessor(patch_size=4, size={"shortest_edge": 64, "longest_edge": 4000})
        return t.Qwen3VLProcessor(image_processor=_qwen_images(), video_processor=videos, **common)
    if kind == "gemma3":
        return t.Gemma3Processor(t.Gemma3ImageProcessorPil(size=square), image_seq_length=4, **common)
    if kind == "gemma4":
        sizes = {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70}
        parts = {
            "image_processor": t.Gemma4ImageProcessor(**sizes),
            "video_processor": t.Gemma4VideoProcessor(**sizes, num_frames=2),
        }
        return t.Gemma4Processor(feature_extractor=t.Gemma4AudioFeatureExtractor(), **parts, **common)
    if kind == "internvl":
        images = t.GotOcr2ImageProcessor(size=square, max_patches=3)
        return t.InternVLProcessor(
            images, video_processor=t.InternVLVideoProcessor(size=square), image_seq_length=4, **common
        )
    if kind == "mistral3":
        images = t.PixtralImageProcessor(size={"longest_edge": 32}, patch_size=4)
        return t.PixtralProcessor(images, patch_size=4, spatial_merge_size=2, **common)
    images = t.LlavaNextImageProcessor(
        size={"shortest_edge": 16}, crop_size=16, image_grid_pinpoints=[[16, 32], [32, 16], [32, 32]]
    )
    return t.LlavaNextProcessor(
        images, patch_size=4, vision_feature_select_strategy="default", num_additional_image_tokens=1, **common
    )


def _config(kind, words, **text_settings):
    ids = {f"{name}_id": words.convert_tokens_to_ids(token) for name, token in MARKS.get(kind, QWEN_MARKS).items()}
    text = tiny.ARCHITECTURES["qwen2"] | {
        "vocab_size": len(words),
        "bos_token_id": 0,
        "eos_token_id": 2,
        "pad_token_id": 1,
        "max_position_embeddings": 1024,
    }
    text, tower, more = text | text_settings, dict(TOWER), {}
    if "qwen" in kind:
        text |= {"head_dim": 8, "rope_parameters": ROPE}
        if kind != "qwen3_vl":
            text |= (
                LINEAR
                | {"rope_parameters": ROPE | {"partial_rotary_factor": 0.25}}
                | (EXPERTS if "moe" in kind else {})
            )
        tower = {"depth": 2, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 32}
        tower |= {"patch_size": 4, "num_position_embeddings": 16, "initializer_range": 0.2}
        tower |= {"deepstack_visual_indexes": [0]} if kind == "qwen3_vl" else {}
        more = ids
    elif kind == "gemma3":
        text |= WINDOW
        more = {"mm_tokens_per_image": 4, **{name.replace("_id", "_index"): value for name, value in ids.items()}}
    elif kind == "gemma4":
        text |= WINDOW | {"num_hidden_layers": 4, "layer_types": WINDOW["layer_types"] * 2, "num_kv_shared_layers": 2}
        text["pad_token_id"] = words.pad_token_id  # it embeds this at image positions, and the Trainer aligns the two
        text |= {"vocab_size_per_layer_input": len(words), "hidden_size_per_layer_input": 8, "global_head_dim": 16}
        tower = {name: TOWER[name] for name in TOWER if name != "image_size"} | {
            "num_key_value_heads": 2,
            "head_dim": 8,
        }
        tower |= {"pooling_kernel_size": 2, "position_embedding_size": 128}
        audio = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 16}
        more = ids | {"audio_config": audio | {"subsampling_conv_channels": [8, 4]}}
    elif kind == "internvl":
        text["model_type"] = "qwen2"
        tower |= {"image_size": [16, 16], "patch_size": [4, 4]}
        more = {"image_token_id": ids["context_image_token_id"]}
    elif kind == "mistral3":
        text |= {"model_type": "mistral", "head_dim": 8}
        tower |= {"model_type": "pixtral", "head_dim": 8, "image_size": 32}
        more = {"image_token_index": ids["image_token_id"]}
    else:
        text["model_type"], tower["model_type"] = "llama", "clip_vision_model"
        more = {"image_token_index": ids["image_token_id"], "image_grid_pinpoints": [[16, 32], [32, 16], [32, 32]]}
    return transformers.AutoConfig.for_model(kind, text_config=text, vision_config=tower, **more)


def save(folder, kind, **text_settings):
    torch.manual_seed(0)
    made = processor(kind)
    model = transformers.AutoModelForImageTextToText.from_config(_config(kind, made.tokenizer, **text_settings))
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and "projector" in name:
            weight.data.normal_(std=0.5)  # Gemma 3's starts at zero
    model.save_pretrained(folder)
    for part in (made.image_processor, made.tokenizer) if isinstance(made, tiny_vlm.QwenProcessor) else (made,):
        part.save_pretrained(folder)
    return folder


def stock_inputs(made, row, folder, *, as_question=False, videos=None):
    """One row through the stock template and processor. `videos` are more keywords for the processor."""
    messages = []
    for message in row["messages"][: -1 if as_question else None]:
        pieces = message["content"].replace("<image>", "\0image\0").replace("<video>", "\0video\0").split("\0")
        parts = [
            {"type": piece} if place % 2 else {"type": "text", "text": piece} for place, piece in enumerate(pieces)
        ]
        messages.append(message | {"content": parts})
    text = made.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=as_question)
    images = [Image.open(folder / name) for name in row.get("images", ())]
    inputs = dict(
        made(
            text=[text],
            images=[images] if images else None,
            add_special_tokens=False,
            return_tensors="pt",
            **videos or {},
        )
    )
    return inputs if as_question else inputs | {"labels": tiny_vlm.answer_labels(inputs["input_ids"], made.tokenizer)}


def stock_step(model, batches):
    """The mean loss over all rows' labels, and its gradients, from one row at a time."""
    counts = [int((batch["labels"] != -100).sum()) for batch in batches]
    model.train().zero_grad()
    loss = sum(model(**batch).loss * count for batch, count in zip(batches, counts, strict=True)) / sum(counts)
    loss.backward()
    return loss.item(), tiny.gradients(model)


def write_clip(path, frames, per_second):
    """A lossless video file, so that its frames can be compared exactly."""
    import av

    with av.open(str(path), "w") as container:
        stream = container.add_stream("ffv1", rate=per_second)
        (stream.width, stream.height), stream.pix_fmt = frames[0].size, "bgr0"
        for frame in [*(av.VideoFrame.from_ndarray(np.array(each)) for each in frames), None]:
            container.mux(stream.encode(frame))
