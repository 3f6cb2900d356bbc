"""Tiny random models, a tiny tokenizer, and reference results from plain transformers."""

import json
import random
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace

import torch
import transformers
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from chat_templates import CHATML, SPECIAL_TOKENS

VOCABULARY = 400
COLOURS = {"sky": "blue", "grass": "green", "snow": "white", "coal": "black", "rose": "red", "sun": "yellow"}
SYSTEM = "You name the colour of things, in one word."

_DECODER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    # Large enough that attention, and so any leak between rows, moves the loss.
    "initializer_range": 0.2,
}
ARCHITECTURES = {
    "llama": {**_DECODER, "tie_word_embeddings": True},
    "qwen2": _DECODER,
    "qwen3": {**_DECODER, "head_dim": 16},
    "mistral": {**_DECODER, "sliding_window": 9},
    "gemma2": {
        **_DECODER,
        "head_dim": 8,
        "sliding_window": 9,
        "query_pre_attn_scalar": 4,
        "attn_logit_softcapping": 1.5,
        "final_logit_softcapping": 2.0,
    },
    "gemma4_text": {
        **{**_DECODER, "num_hidden_layers": 4, "num_kv_shared_layers": 2, "head_dim": 8, "global_head_dim": 16},
        **{"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"] * 2},
        **{"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 8},
    },
    "phi3": _DECODER,
    "gpt2": {
        **{"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 128, "initializer_range": 0.2},
        **{"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0},
    },
    "mixtral": {**_DECODER, "num_local_experts": 4, "num_experts_per_tok": 2},
    "cohere": {**_DECODER, "logit_scale": 0.25},
    "granite": {**_DECODER, "logits_scaling": 4.0},
    "lfm2": {**_DECODER, "layer_types": ["conv", "full_attention"]},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4, "initializer_range": 0.2},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
    "m2m_100": {
        **{"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48},
        **{
            "dropout": 0.0,
            "attention_dropout": 0.0,
            "encoder_layerdrop": 0.0,
            "decoder_layerdrop": 0.0,
            "init_std": 0.2,
        },
    },
    "t5": {
        **{"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4},
        **{"dropout_rate": 0.0, "decoder_start_token_id": 0},
    },
}

_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_LINEAR_ATTENTION = {
    **{"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8, "linear_value_head_dim": 8},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "shared_expert_intermediate_size": 16},
}
_GROUPED_ROUTER = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
MIXTURES = {
    "qwen3_moe": {**_DECODER, **_EXPERTS, "num_experts": 4},
    "qwen3_next": {**_DECODER, **_EXPERTS, **_LINEAR_ATTENTION, "num_experts": 4, "head_dim": 16},
    "qwen3_5_moe_text": {
        **{**_DECODER, **_EXPERTS, **_LINEAR_ATTENTION, "num_experts": 4, "head_dim": 32},
        "rope_parameters": {
            **{"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25},
            **{"mrope_section": [2, 1, 1], "mrope_interleaved": True},
        },
    },
    "gpt_oss": {
        **{**_DECODER, "intermediate_size": 64, "head_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2},
        **{"sliding_window": 9, "max_position_embeddings": 131072},
    },
    "deepseek_v3": {
        **{**_DECODER, **_EXPERTS, **_GROUPED_ROUTER, "num_key_value_heads": 4, "q_lora_rank": 16, "kv_lora_rank": 16},
        **{"qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8},
    },
    "glm4_moe": {**_DECODER, **_EXPERTS, **_GROUPED_ROUTER, "head_dim": 8},
}
HYBRIDS = {
    "falcon_h1": {
        **{**_DECODER, "head_dim": 8, "mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_head": 8},
        **{"mamba_d_state": 4, "mamba_chunk_size": 8},
    },
    "nemotron_h": {
        **{"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2},
        **{"head_dim": 8, "hybrid_override_pattern": "M*E-", "initializer_range": 0.2, "mamba_num_heads": 4},
        **{"mamba_head_dim": 8, "ssm_state_size": 4, "n_groups": 1, "chunk_size": 8, "n_routed_experts": 4},
        **{**_EXPERTS, "moe_shared_expert_intermediate_size": 16},
    },
}


def model(kind, **overrides):
    torch.manual_seed(0)
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": 2, "bos_token_id": 0, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(kind, **tokens | (ARCHITECTURES | MIXTURES | HYBRIDS)[kind] | overrides)
    loader = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    # Eager attention is the textbook formula, with nothing in common with the kernels under test.
    built = loader.from_config(config, attn_implementation="eager")
    built.get_input_embeddings().weight.data[2].normal_(std=0.2)  # the pad row starts at zero, but it is EOS too
    return built


def with_lora(base, **overrides):
    # Random B matrices: with PEFT's zeros, every gradient of A is zero and would match anything.
    settings = {"target_modules": "all-linear", "init_lora_weights": False, "r": 4, "lora_alpha": 6}
    settings["fan_in_fan_out"] = base.config.model_type == "gpt2"
    return get_peft_model(base, LoraConfig(**settings | overrides))


@cache
def _trained_tokenizer():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    corpus = [message["content"] for row in colour_rows() for message in row] + ["system user assistant model"]
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(corpus, trainer)
    backend.add_tokens(["<think>", "</think>"])
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return backend.to_str()


def tokenizer(template=CHATML, eos="<|im_end|>"):
    """It adds BOS unless told not to, and its pad token is its EOS."""
    backend = Tokenizer.from_str(_trained_tokenizer())
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token=eos, pad_token=eos, chat_template=template
    )


def save(folder, kind, template=CHATML, eos="<|im_end|>", **overrides):
    model(kind, **overrides).save_pretrained(folder)
    tokenizer(template, eos).save_pretrained(folder)
    return folder


def chat(*texts, system=None):
    turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    return [{"role": "system", "content": system}, *turns] if system else turns


def colour_rows():
    forms = ["What colour is {}?", "Colour of {}", "Tell me, please, the colour that {} has.", "{}?"]
    return [chat(form.format(thing), colour, system=SYSTEM) for form in forms for thing, colour in COLOURS.items()]


def write_rows(path, conversations):
    path.write_text("".join(json.dumps({"messages": row}) + "\n" for row in conversations), encoding="utf-8")
    return path


def read_lines(text):
    return [json.loads(line) for line in text.split("\n") if line]


def token_rows(count=8, prefix=0, seed=0):
    """Uneven rows with scattered labels. With a prefix they form a tree, and labels fall in it too."""
    rng = random.Random(seed)

    def tokens(length):
        return [rng.randrange(20, VOCABULARY) for _ in range(length)]

    trunk, branch = tokens(prefix), tokens(prefix // 2)
    rows = []
    for index in range(count):
        ids = trunk + (branch if index % 2 else []) + tokens(rng.randint(3, 22))
        labels = [token if rng.random() < 0.2 + 0.09 * index else -100 for token in ids]
        labels[-2] = ids[-2]
        rows.append({"input_ids": ids, "labels": labels})
    return rows


def padded(rows):
    def fill(lists, filler):
        width = max(map(len, lists))
        return torch.tensor([row + [filler] * (width - len(row)) for row in lists])

    ids = [row["input_ids"] for row in rows]
    return {
        "input_ids": fill(ids, 2),
        "attention_mask": fill([[1] * len(row) for row in ids], 0),
        "labels": fill([row["labels"] for row in rows], -100),
    }


def gradients(module):
    return {
        name: torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.clone()
        for name, parameter in module.named_parameters()
        if parameter.requires_grad
    }


def plain_step(module, rows):
    module.train().zero_grad()
    loss = module(**padded(rows))["loss"]
    loss.backward()
    result = loss.item(), gradients(module)
    module.zero_grad()
    return result


class StepRecorder(transformers.TrainerCallback):
    """Keeps each step's gradients, before any update: Adam would hide a wrong scale."""

    def __init__(self):
        self.gradients = []

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.gradients.append(gradients(model))


def training_arguments(folder, **overrides):
    settings = {
        "per_device_train_batch_size": 8,
        "num_train_epochs": 1,
        "learning_rate": 0.0,
        "max_grad_norm": 0.0,
        "logging_steps": 1,
        "save_strategy": "no",
        "train_sampling_strategy": "sequential",
        "use_cpu": True,
        "disable_tqdm": True,
    }
    return transformers.TrainingArguments(str(folder), **settings | overrides)


def trainer_steps(trainer_class, module, rows, arguments, more_callbacks=(), **keywords):
    """Each step's loss and gradients."""
    recorder = StepRecorder()
    trainer = trainer_class(module, arguments, padded, rows, callbacks=[recorder, *more_callbacks], **keywords)
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return list(zip(losses, recorder.gradients, strict=True))


@contextmanager
def saved_for_backward(module):
    """Counts the bytes that training passes keep for backward, weights aside."""
    storages, weights = {}, {weight.data_ptr() for weight in module.parameters()}

    def keep(tensor):
        if module.training and (storage := tensor.untyped_storage()).data_ptr() not in weights:
            storages[storage.data_ptr()] = storage
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        yield (kept := SimpleNamespace())
    kept.bytes = sum(storage.nbytes() for storage in storages.values())


def assert_same_step(actual, expected, tolerance=1e-4):
    """The loss and each tensor of gradients, relative to its own size."""
    assert abs(actual[0] - expected[0]) <= tolerance * abs(expected[0])
    assert actual[1].keys() == expected[1].keys()
    largest = max(gradient.norm() for gradient in expected[1].values())
    assert largest > 0
    for name, wanted in expected[1].items():
        # A key's bias has a true gradient of zero, so only rounding is left of it.
        assert (actual[1][name] - wanted).norm() <= tolerance * wanted.norm() + 1e-7 * largest, name
