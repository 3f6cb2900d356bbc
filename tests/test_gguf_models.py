"""Each architecture and type of GGUF file, run by llama.cpp."""

import json
import re
from pathlib import Path

import gguf
import pytest
import torch
import transformers
from tokenizers import Regex, pre_tokenizers

import llama_cpp
import tiny
from chat_templates import QWEN3
from test_gguf import TEXTS, YARN, tokenizer

DECODER = tiny.ARCHITECTURES["qwen3"] | {"vocab_size": 384, "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 2}
EXPERTS = {"num_experts": 12, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "norm_topk_prob": True}
GEMMA = {
    **{"sliding_window": 9, "query_pre_attn_scalar": 6, "final_logit_softcapping": 9.0, "num_hidden_layers": 3},
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "rope_theta": 1000.0, "factor": 8.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
    },
    "tie_word_embeddings": False,  # a tied random model only repeats its last token
}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"image_size": 28, "patch_size": 14}
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def save(kind, changes, *, original_format=True):
    """Saves a random model as `model`, with norms that matter."""
    torch.manual_seed(0)
    if kind in ("gemma3", "mistral3"):
        text = DECODER | changes | {"model_type": {"gemma3": "gemma3_text", "mistral3": "mistral"}[kind]}
        settings = {"text_config": text, "vision_config": dict(VISION), "tie_word_embeddings": False}
        loader = transformers.AutoModelForImageTextToText
    else:
        settings, loader = DECODER | changes, transformers.AutoModelForCausalLM
    model = loader.from_config(transformers.AutoConfig.for_model(kind, **settings), attn_implementation="eager").eval()
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained("model", save_original_format=original_format)
    words = tokenizer("")
    if "mistral" in kind:
        words.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.Split(Regex(TEKKEN), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
        )
    words.save_pretrained("model")
    return model


def export(cli, kind="f32", *flags, code=0):
    return cli("export", "--ckpt_dir", "model", "--to_gguf", kind, "--output_dir", "out", *flags, code=code).err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "changes", "original_format"),
    [
        pytest.param("llama", {"rope_parameters": YARN | {"attention_factor": 0.8}}, True, id="llama"),
        pytest.param(
            "qwen2", {"head_dim": 8, "rope_parameters": YARN | {"beta_fast": 2.0, "beta_slow": 0.1}}, True, id="qwen2"
        ),
        pytest.param("qwen3", {"rope_parameters": YARN | {"mscale": 3.0, "mscale_all_dim": 1.0}}, True, id="qwen3"),
        pytest.param("qwen3_moe", EXPERTS, True, id="experts one by one"),
        pytest.param("qwen3_moe", EXPERTS, False, id="fused experts"),
        pytest.param("mistral", {"sliding_window": None}, True, id="mistral"),
        pytest.param("mistral3", {"sliding_window": None}, False, id="mistral3"),
        pytest.param("gemma3_text", GEMMA, True, id="gemma3_text"),
        pytest.param("gemma3", GEMMA, True, id="gemma3"),
    ],
)
def test_greedy_tokens_are_those_of_transformers(kind, changes, original_format, cli):
    model, prompt = save(kind, changes, original_format=original_format), list(range(40, 100))
    words = transformers.AutoTokenizer.from_pretrained("model")
    # The server holds back half a character, so both sides keep to tokens that are whole text.
    banned = [i for i in range(384) if i < 12 or i >= len(words) or "\ufffd" in words.decode(i)]
    output = model.generate(
        torch.tensor([prompt]),
        **{"max_new_tokens": 24, "do_sample": False, "suppress_tokens": banned},
        **{"output_logits": True, "return_dict_in_generate": True},
    )
    wanted = output.sequences[0, len(prompt) :].tolist()

    said = export(cli)

    assert ("language model alone" in said) == (kind in ("gemma3", "mistral3"))
    flags = " ".join(re.findall(r"--yarn-\S+ \d+(?:\.\d+)?", said)).split()
    with llama_cpp.serving("out/model-f32.gguf", *flags) as post:
        for text in TEXTS:
            assert post("tokenize", content=text)["tokens"] == words.encode(text, add_special_tokens=False)
        greedy = {"temperature": 0, "logit_bias": [[token, False] for token in banned]}
        steps = post("completion", prompt=prompt, n_predict=24, n_probs=1, **greedy)["completion_probabilities"]
    assert [step["id"] for step in steps] == wanted and len(set(wanted)) > 4
    likeliest = torch.cat(output.logits).log_softmax(-1).max(-1).values.tolist()
    assert [step["top_logprobs"][0]["logprob"] for step in steps] == pytest.approx(likeliest, abs=0.01)


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [
        ("qwen3_moe", EXPERTS | {"norm_topk_prob": False}, "not normalized"),
        ("qwen3_moe", EXPERTS | {"mlp_only_layers": [0]}, "layers without experts"),
        ("gemma3_text", GEMMA | {"layer_types": ["full_attention", *["sliding_attention"] * 2]}, "this order"),
        ("llama", {"rope_parameters": YARN | {"truncate": False}}, "YaRN without truncation"),
        ("qwen2", {}, "this head size"),
        ("phi3", {}, "--gguf_converter"),
    ],
)
def test_what_llama_cpp_would_compute_otherwise_is_refused(kind, changes, cause, cli):
    save(kind, changes)

    assert cause in export(cli, code=2)


def test_mistrals_context_ends_where_its_window_would_begin_to_slide(cli):
    save("mistral", {"sliding_window": 64})

    assert "context is 64 tokens" in export(cli)
    assert gguf.GGUFReader("out/model-f32.gguf").fields["llama.context_length"].contents() == 64


def test_added_runs_of_spaces_are_text_and_a_special_token_needs_no_row(cli):
    tiny.model("llama", vocab_size=len(words := tokenizer("sentencepiece")) + 1).save_pretrained("model")
    words.add_tokens(["▁▁"])
    words.add_tokens(["<image>"], special_tokens=True)
    words.save_pretrained("model")

    export(cli)

    fields = gguf.GGUFReader("out/model-f32.gguf").fields
    last = [fields[f"tokenizer.ggml.{name}"].contents()[-1] for name in ("tokens", "token_type")]
    assert last == ["▁▁", gguf.TokenType.NORMAL]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "stored_as", "tolerance"), [("bf16", "BF16", 0.01), ("Q4_K_M", "Q4_K", 0.1)])
def test_a_smaller_type_holds_the_weights_and_runs(kind, stored_as, tolerance, cli):
    llama_cpp.require("llama-quantize")
    model = save("qwen3_moe", EXPERTS | {"hidden_size": 256, "moe_intermediate_size": 256, "num_experts": 3})

    export(cli, kind)

    (file,) = Path("out").glob("*.gguf")
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    up, router = tensors["blk.0.ffn_up_exps.weight"], tensors["blk.0.ffn_gate_inp.weight"]
    assert (file.name, up.tensor_type.name, router.tensor_type.name) == (f"model-{kind.lower()}.gguf", stored_as, "F32")
    wanted = model.model.layers[0].mlp.experts.gate_up_proj[:, 256:]
    assert (torch.tensor(gguf.dequantize(up.data, up.tensor_type)) - wanted).norm() < tolerance * wanted.norm()
    with llama_cpp.serving(file) as post:
        assert post("completion", prompt=[40, 41], n_predict=1, logit_bias=[["a", 100]])["content"] == "a"


def test_a_missing_program_is_named_before_any_work(cli, monkeypatch):
    monkeypatch.setenv("PATH", "")

    assert "needs llama-quantize on the PATH" in export(cli, "q4_k_m", code=2)
    assert "gone.py is no program" in export(cli, "f16", "--gguf_converter", "gone.py", code=2)


def test_the_named_converter_gets_the_model_and_its_failure_leaves_nothing(cli):
    """conda-forge's llama.cpp lacks the converter, so a script with its command line reports what it was given."""
    save("phi3", {})
    Path("convert.py").write_text(
        "import argparse, json, os\n"
        "parser = argparse.ArgumentParser()\n"
        "for name in ('model', '--outfile', '--outtype', '--model-name'): parser.add_argument(name)\n"
        "args = parser.parse_args()\n"
        "if args.outtype == 'f32': raise SystemExit('Model Phi is not supported')\n"
        "size = os.path.getsize(args.model + '/model.safetensors')\n"
        "template = json.load(open(args.model + '/tokenizer_config.json'))['chat_template']\n"
        "json.dump([args.outtype, size, template], open(args.outfile, 'w'))\n"
    )

    assert "Model Phi is not supported" in export(cli, "f32", "--gguf_converter", "convert.py", code=1)
    assert sorted(path.name for path in Path().iterdir()) == ["convert.py", "model"]
    export(cli, "bf16", "--gguf_converter", "convert.py")

    wanted = ["bf16", Path("model/model.safetensors").stat().st_size, tokenizer("").chat_template]
    assert json.loads(Path("out/model-bf16.gguf").read_text()) == wanted


@pytest.mark.slow
def test_llama_cpp_prompts_with_the_runs_system_prompt_and_thinking_switch(sft, cli):
    sft("--model", tiny.save(Path("qwen"), "llama", QWEN3), "--max_steps", 1)  # rows with no reasoning

    cli("export", "--ckpt_dir", "out", "--to_gguf", "f16", "--verify", "false", "--output_dir", "merged")

    as_trained = tiny.tokenizer(QWEN3).apply_chat_template(
        tiny.chat("Hi", system=tiny.SYSTEM), add_generation_prompt=True, enable_thinking=False, tokenize=False
    )
    with llama_cpp.serving("merged/model-f16.gguf", "--reasoning", "on") as post:
        assert post("apply-template", messages=tiny.chat("Hi"))["prompt"] == as_trained


def test_a_merge_of_twice_the_bases_size_says_so(cli):
    tiny.model("llama").bfloat16().save_pretrained("base")
    tiny.tokenizer().save_pretrained("base")
    adapted = tiny.with_lora(transformers.AutoModelForCausalLM.from_pretrained("base"))
    merge = ["export", "--merge_lora", "--verify", "false", "--ckpt_dir"]
    adapted.save_pretrained("strong")
    adapted.peft_config["default"].lora_alpha /= 3000
    adapted.save_pretrained("faint")

    assert "twice the size" not in cli(*merge, "strong").err
    assert "fp32, twice the size of the base's bf16" in cli(*merge, "faint").err
