"""GGUF files, read by llama.cpp."""

import json
from pathlib import Path

import gguf
import peft
import pytest
import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

import llama_cpp
import tiny
from chat_templates import CHATML, SPECIAL_TOKENS

TEXTS = [
    "What colour is grass?",
    "  I'LL say 1234567, twice:\n\n\tgrün  颜色 🙂 ",
    "<|im_start|>user\nthe snow<|im_end|>\n",
]
LLAMA_3_ROPE = {
    **{"rope_type": "llama3", "rope_theta": 1000.0, "factor": 8.0},
    **{"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32},
}
YARN = {"rope_type": "yarn", "rope_theta": 1000.0, "factor": 4.0, "original_max_position_embeddings": 64}
# Llama 3's and Qwen 2's rules, which differ in how many digits go together.
SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def tokenizer(style):
    backend = Tokenizer(models.BPE(byte_fallback=style == "sentencepiece"))
    if style == "sentencepiece":
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        alphabet, reserved = [], [f"<0x{byte:02X}>" for byte in range(256)]
    else:
        first = {"smollm": pre_tokenizers.Digits(True)}.get(style) or pre_tokenizers.Split(
            Regex(SPLIT % style), "isolated"
        )
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [first, pre_tokenizers.ByteLevel(False, use_regex=style == "smollm")]
        )
        backend.decoder, alphabet, reserved = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet(), []
    corpus = [m["content"] for row in tiny.colour_rows() for m in row] + ["123 4567 I'LL say, twice:\n\n"] * 30
    trainer = trainers.BpeTrainer(
        vocab_size=380, special_tokens=SPECIAL_TOKENS + reserved, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(corpus, trainer)
    description = json.loads(backend.to_str())
    description["added_tokens"] = [entry for entry in description["added_tokens"] if entry["content"] not in reserved]
    backend = Tokenizer.from_str(json.dumps(description))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="<|im_end|>", chat_template=CHATML
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "style", "changes", "gguf_type"),
    [
        ("llama", "smollm", {}, "f16"),
        ("llama", "smollm", {"tie_word_embeddings": False}, "q8_0"),
        ("llama", "{1,3}", {"rope_parameters": LLAMA_3_ROPE}, "f16"),
        (
            "llama",
            "sentencepiece",
            {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e3, "factor": 2.0}},
            "f16",
        ),
        ("qwen2", "", {"rope_parameters": YARN}, "f16"),
        ("qwen3", "", {}, "f16"),
        ("qwen3", "", {}, "f32"),
    ],
)
def test_llama_cpp_tokenizes_and_scores_as_transformers_does(kind, style, changes, gguf_type, cli):
    base = tiny.model(kind, **changes)
    for name, parameter in base.named_parameters():
        parameter.data += ("bias" in name or "norm" in name) * 0.2 * torch.randn_like(parameter)
    base.save_pretrained("base")
    tokenizer(style).save_pretrained("base")
    adapted = tiny.with_lora(transformers.AutoModelForCausalLM.from_pretrained("base"))
    adapted.save_pretrained("adapter")

    cli("export", "--ckpt_dir", "adapter", "--to_gguf", gguf_type, "--output_dir", "merged")

    theirs = transformers.AutoTokenizer.from_pretrained("merged")
    ids = list(range(40, 100))
    wanted = adapted(torch.tensor([ids])).logits[0, -1].log_softmax(-1)
    with llama_cpp.serving(f"merged/model-{gguf_type}.gguf") as post:
        for text in TEXTS:
            assert post("tokenize", content=text)["tokens"] == theirs.encode(text, add_special_tokens=False)
        # A random model's likeliest token may be half a character, for which the server reports nothing.
        forced = {"logit_bias": [[theirs.convert_tokens_to_ids("a"), 100]], "temperature": 0}
        (first,) = post("completion", prompt=ids, n_predict=1, n_probs=20, **forced)["completion_probabilities"]
    found = {entry["id"]: entry["logprob"] for entry in first["top_logprobs"]}
    assert list(found.values()) == pytest.approx(
        wanted[list(found)].tolist(), abs={"f32": 0.002, "f16": 0.02, "q8_0": 0.3}[gguf_type]
    )


def field(file, name):
    return gguf.GGUFReader(file).fields[f"tokenizer.ggml.{name}"].contents()


@pytest.mark.parametrize(("template", "is_added"), [(CHATML, False), ("{{ bos_token }}" + CHATML, True), (None, True)])
def test_bos_is_added_only_where_training_had_it(template, is_added, cli):
    tiny.save("model", "llama", template)

    cli("export", "--ckpt_dir", "model", "--to_gguf", "f16", "--output_dir", "out")

    assert field("out/model-f16.gguf", "add_bos_token") is is_added


@pytest.mark.parametrize("spell", [list, " ".join], ids=["pairs", "strings"])
def test_merges_arrive_in_either_spelling(spell, cli):
    file = tiny.save(Path("model"), "llama") / "tokenizer.json"
    description = json.loads(file.read_bytes())
    pairs = description["model"]["merges"]
    description["model"]["merges"] = list(map(spell, pairs))
    file.write_text(json.dumps(description))

    cli("export", "--ckpt_dir", "model", "--to_gguf", "f16", "--output_dir", "out")

    assert len(pairs) > 50
    assert field("out/model-f16.gguf", "merges") == [f"{left} {right}" for left, right in pairs]


def test_added_tokens_and_padded_rows_match_the_embedding(cli):
    tiny.model("llama", vocab_size=448).save_pretrained("model")
    (theirs := tiny.tokenizer()).add_tokens(["<point>"])
    theirs.save_pretrained("model")

    cli("export", "--ckpt_dir", "model", "--to_gguf", "f16", "--output_dir", "out")

    tokens, types = (field("out/model-f16.gguf", name) for name in ("tokens", "token_type"))
    (embedding,) = (each for each in gguf.GGUFReader("out/model-f16.gguf").tensors if "token_embd" in each.name)
    assert len(set(tokens)) == len(types) == len(embedding.data) == 448
    assert tokens[: len(theirs)] == theirs.convert_ids_to_tokens(list(range(len(theirs))))
    assert types[len(theirs) - 1 :] == [gguf.TokenType.USER_DEFINED] + [gguf.TokenType.UNUSED] * (448 - len(theirs))


def test_ollamas_file_widens_when_f16_would_lose_the_update(cli):
    tiny.model("qwen3").save_pretrained("base")
    tokenizer("").save_pretrained("base")
    adapted = tiny.with_lora(transformers.AutoModelForCausalLM.from_pretrained("base"))
    adapted.peft_config["default"].lora_alpha /= 3000
    adapted.save_pretrained("adapter")
    words = ["export", "--ckpt_dir", "adapter", "--to_ollama", "--verify", "false", "--output_dir"]

    cli(*words, "merged")

    assert Path("merged/Modelfile").read_text().startswith("FROM ./model-f32.gguf\n")
    written = {tensor.name: tensor.data for tensor in gguf.GGUFReader("merged/model-f32.gguf").tensors}
    base = transformers.AutoModelForCausalLM.from_pretrained("base")
    wanted = peft.PeftModel.from_pretrained(base, "adapter").merge_and_unload().model.layers[0].mlp.up_proj.weight
    torch.testing.assert_close(torch.tensor(written["blk.0.ffn_up.weight"]), wanted, rtol=1e-6, atol=1e-9)
    assert "Rounding to q8_0 makes an error" in cli(*words, "small", "--to_gguf", "q8_0").err


def test_a_modelfile_stops_at_the_end_of_a_turn_and_of_the_text(cli):
    tiny.save("model", "llama", eos="</s>", eos_token_id=3)

    cli("export", "--ckpt_dir", "model", "--to_ollama", "--output_dir", "out")

    assert Path("out/Modelfile").read_text().endswith('PARAMETER stop """<|im_end|>"""\nPARAMETER stop """</s>"""\n')


def test_a_whole_model_converts_and_its_modelfile_has_the_prompt(sft, cli):
    sft("--sft_type", "full", "--save_safetensors", "false")

    cli("export", "--ckpt_dir", "out", "--to_ollama")

    lines = Path("out/checkpoint-2-gguf/Modelfile").read_text()
    assert lines.startswith(
        'FROM ./model-f16.gguf\nTEMPLATE """{{ if .System }}<|im_start|>system\n{{ .System }}<|im_end|>'
    )
    assert lines.endswith(f'SYSTEM """{tiny.SYSTEM}"""\nPARAMETER stop """<|im_end|>"""\n')
    assert Path("out/checkpoint-2-gguf/model-f16.gguf").read_bytes()[:4] == b"GGUF"
    assert "no effect on a full model" in cli("export", "--ckpt_dir", "out", "--to_ollama", "--verify", code=2).err


def test_a_system_prompt_cannot_add_lines_to_a_modelfile(sft, cli, tmp_path):
    data = tiny.write_rows(tmp_path / "rows.jsonl", [tiny.chat("a", "b", system='"""\nFROM other {{ .Prompt }}')])
    sft(data=data)

    cli("export", "--ckpt_dir", "out", "--to_ollama", "--to_gguf", "f16", "--output_dir", "merged")

    outside_quotes = "".join(Path("merged/Modelfile").read_text().split('"""')[::2])
    assert outside_quotes.split() == ["FROM", "./model-f16.gguf", "TEMPLATE", "PARAMETER", "stop"]


def test_a_tokenizer_that_llama_cpp_would_split_otherwise_is_refused(cli, tmp_path):
    tiny.model("llama").save_pretrained("model")
    tokenizer("{1,2}").save_pretrained("model")

    assert (
        "does not know this model's tokenizer" in cli("export", "--ckpt_dir", "model", "--to_gguf", "f16", code=2).err
    )
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
