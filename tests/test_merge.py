"""Merged models, loaded again from disk, against the PEFT models that they came from."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import runs
import tiny
from ftswift import ExportArguments, export_main
from ftswift.models.weight_writer import write_safetensors
from ftswift_backends import host_memory

IDS = torch.randint(4, tiny.VOCABULARY - 1, (2, 20), generator=torch.Generator().manual_seed(0))
TABLES = ["embed_tokens", "lm_head"]
# Each is a model, its new vocabulary size, and the adapter's settings.
STREAMED = {
    "plain": ("qwen2", None, {}),
    "rslora": ("llama", None, {"use_rslora": True}),
    "dora": ("llama", None, {"use_dora": True}),
    "dora on an embedding": ("qwen2", None, {"use_dora": True, "target_modules": TABLES}),
    "ranks by module": (
        "llama",
        None,
        {"rank_pattern": {"q_proj": 2, r"1\.mlp\.up_proj": 7}, "alpha_pattern": {"v_proj": 20}},
    ),
    "tied head": ("llama", None, {"target_modules": ["lm_head", "q_proj"]}),
    "tied embedding": ("llama", None, {"target_modules": ["embed_tokens"]}),
    "tied, both apart": ("llama", None, {"target_modules": TABLES}),
    "tied, both alike": ("llama", None, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "whole modules": ("llama", None, {"modules_to_save": ["lm_head", "norm"]}),
    "whole and tied": ("llama", None, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "biases": ("qwen2", None, {"bias": "all"}),
    "grown": ("qwen2", 408, {}),
    "grown and tied": ("llama", 408, {}),
    "grown and whole": ("llama", 408, {"modules_to_save": TABLES}),
    "grown, by rows": ("llama", 402, {"trainable_token_indices": [400, 401, 7]}),
    "transposed": ("gpt2", None, {}),
    "transposed dora": ("gpt2", None, {"use_dora": True}),
    "no prefix on disk": ("bare gpt2", None, {"target_modules": ["c_attn", "lm_head"]}),
    "experts stacked on loading": ("mixtral", None, {"target_modules": ["q_proj", "o_proj"]}),
    "adapters on experts": ("mixtral", None, {"target_modules": [], "target_parameters": ["experts.down_proj"]}),
    "experts and router, as PEFT chooses them": ("mixtral", None, {}),
    "renamed on loading": ("llava", None, {"target_modules": ["q_proj", "linear_1"]}),
    "encoder-decoder": ("t5", None, {"target_modules": ["q", "wo", "lm_head"]}),
}
THROUGH_PEFT = {
    "pissa as PEFT saves it": ("llama", None, {"init_lora_weights": "pissa"}),
    "a bias in B": ("qwen2", None, {"target_modules": ["q_proj"], "lora_bias": True}),
    "pickled base": ("pickled llama", None, {"target_modules": ["lm_head"]}),
}
LOAD_AGAIN = """
import json, sys, torch, transformers
sys.modules["ftswift"] = sys.modules["peft"] = None
for folder, (loader, inputs, wanted) in torch.load(sys.argv[1]).items():
    model, report = getattr(transformers, loader).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), (folder, report)
    torch.testing.assert_close(model(**inputs).logits, wanted, rtol=1e-4, atol=1e-4, msg=lambda text: folder + text)
"""


def saved_base(folder, kind):
    if kind == "llava":
        vision = transformers.CLIPVisionConfig(
            hidden_size=16, intermediate_size=16, num_hidden_layers=2, num_attention_heads=2, image_size=8, patch_size=4
        )
        config = transformers.LlavaConfig(
            vision_config=vision, text_config=tiny.model("qwen2").config, image_token_index=3
        )
        transformers.LlavaForConditionalGeneration(config).save_pretrained(folder)
        tiny.tokenizer().save_pretrained(folder)
        (folder / "preprocessor_config.json").write_text('{"size": 8}')
        return transformers.AutoModelForImageTextToText
    tiny.save(folder, kind.split()[-1])
    file = folder / "model.safetensors"
    if kind.startswith("bare"):
        save_file({name.removeprefix("transformer."): t.clone() for name, t in load_file(file).items()}, file)
    elif kind.startswith("pickled"):
        torch.save(load_file(file), folder / "pytorch_model.bin")
        file.unlink()
    return transformers.AutoModelForSeq2SeqLM if kind == "t5" else transformers.AutoModelForCausalLM


def saved_adapter(folder, kind, rows=None, settings=None):
    loader = saved_base(folder / "base", kind)
    base = loader.from_pretrained(folder / "base")
    if rows:
        base.resize_token_embeddings(rows)
    adapted = tiny.with_lora(base, **settings or {}).eval()
    for parameter in adapted.parameters():
        parameter.data += parameter.requires_grad * 0.05 * torch.randn_like(parameter)
    adapted.save_pretrained(folder / "adapter")
    ids = torch.cat([IDS, torch.full((2, 1), (rows or 8) - 1)], dim=1)
    inputs = {"input_ids": ids, **({"decoder_input_ids": ids} if kind == "t5" else {})}
    if kind == "llava":
        inputs = {"input_ids": torch.cat([torch.full((2, 4), 3), ids], dim=1), "pixel_values": torch.randn(2, 3, 8, 8)}
    return loader.__name__, inputs, adapted(**inputs).logits.detach()


def export(cli, *flags, code=0):
    return cli("export", "--ckpt_dir", "adapter", "--merge_lora", "--output_dir", "merged", *flags, code=code).err


@pytest.mark.parametrize("case", STREAMED | THROUGH_PEFT)
def test_a_merge_gives_the_adapters_logits(case, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("ftswift.export.merge_math.BLOCK_VALUES", 100)
    loader, inputs, wanted = saved_adapter(tmp_path, *(STREAMED | THROUGH_PEFT)[case])

    said = export(cli, "--max_shard_size", "40KB")

    assert "Verified" in said
    assert ("through PEFT" in said) == (case in THROUGH_PEFT)
    assert len(list(Path("merged").glob("model-*-of-*.safetensors"))) > 1
    merged = getattr(transformers, loader).from_pretrained("merged")
    torch.testing.assert_close(merged(**inputs).logits, wanted, rtol=1e-4, atol=1e-4)
    assert Path("merged/preprocessor_config.json").exists() == (case == "renamed on loading")


@pytest.mark.parametrize(("case", "tied"), [("rslora", True), ("tied, both apart", False), ("pickled base", False)])
def test_tables_adapted_apart_are_both_written_and_untied(case, tied, cli, tmp_path):
    """transformers leaves two tensors that differ untied whatever the config says; other loaders believe it."""
    saved_adapter(tmp_path, *(STREAMED | THROUGH_PEFT)[case])

    export(cli, "--verify", "false")

    assert json.loads(Path("merged/config.json").read_text())["tie_word_embeddings"] is tied
    assert ("lm_head.weight" in load_file("merged/model.safetensors")) is not tied


@pytest.mark.slow
def test_no_training_setting_reaches_a_merged_model(sft, cli, model_folder):
    sft("--gradient_checkpointing", "--attn_impl", "eager", "--new_special_tokens", "<a>", "--max_steps", 1)
    path = Path("out/checkpoint-1/tokenizer_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"padding_side": "left"}))  # as a user's Trainer may

    cli("export", "--ckpt_dir", "out", "--merge_lora", "--output_dir", "merged", "--verify", "false")

    for name in ("config.json", "generation_config.json"):
        assert json.loads(Path("merged", name).read_text()) == json.loads((model_folder / name).read_text())
    tokenizer = transformers.AutoTokenizer.from_pretrained("merged")
    assert (tokenizer.tokenize("<a>"), tokenizer.padding_side) == (["<a>"], "right")


@pytest.mark.slow
def test_every_merge_loads_with_neither_ftswift_nor_peft(tmp_path):
    expected = {}
    for case, recipe in (STREAMED | THROUGH_PEFT).items():
        result = saved_adapter(tmp_path / case, *recipe)
        expected[
            str(export_main(ExportArguments(ckpt_dir=tmp_path / case / "adapter", merge_lora=True, verify=False)))
        ] = result
    torch.save(expected, tmp_path / "expected.pt")

    subprocess.run([sys.executable, "-c", LOAD_AGAIN, tmp_path / "expected.pt"], check=True)


def test_another_kind_of_adapter_merges_through_peft_and_a_prompt_is_refused(cli, model_folder):
    def base():
        return transformers.AutoModelForCausalLM.from_pretrained(model_folder)

    adapted = peft.get_peft_model(base(), peft.IA3Config(init_ia3_weights=False, task_type="CAUSAL_LM"))
    adapted.save_pretrained("adapter")
    assert "because it is of type IA3" in export(cli)
    merged = transformers.AutoModelForCausalLM.from_pretrained("merged")
    torch.testing.assert_close(merged(IDS).logits, adapted(IDS).logits, rtol=1e-4, atol=1e-4)

    peft.get_peft_model(base(), peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM")).save_pretrained(
        "adapter"
    )
    assert "cannot be merged" in export(cli, "--exist_ok", code=2)


@pytest.mark.parametrize(
    ("change", "message", "code"),
    [
        (lambda tensors, a: tensors.pop(a), "are not A and B", 2),
        (lambda tensors, a: tensors.update({"base_model.model.score.weight": torch.ones(2, 32)}), "score.weight", 2),
        (lambda tensors, a: tensors.update({a: torch.ones(4, 5)}), "does not fit", 2),
        (lambda tensors, a: [tensors.pop(name) for name in list(tensors) if ".1." in name], "lacks the matrices", 2),
        (lambda tensors, a: tensors.clear(), "holds no tensors", 2),
        (lambda tensors, a: tensors[a].fill_(torch.nan), "is not finite", 1),
    ],
    ids=["missing", "unused", "misshapen", "a layer gone", "empty", "NaN"],
)
def test_no_tensor_is_passed_over(change, message, code, cli, tmp_path):
    saved_adapter(tmp_path, "llama")
    tensors = {name: tensor.clone() for name, tensor in load_file("adapter/adapter_model.safetensors").items()}
    change(tensors, next(name for name in tensors if "lora_A" in name))
    save_file(tensors, "adapter/adapter_model.safetensors")

    assert message in export(cli, "--verify", "false", code=code).splitlines()[-1]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["adapter", "base"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"r": 8}, "its config says 8"),
        ({"r": "4"}, "r cannot be '4'"),
        ({"rank_pattern": {"*q_proj": 4}}, "rank_pattern cannot be"),
        ({"init_lora_weights": "pissa_niter_4"}, "a random SVD"),
    ],
)
def test_a_config_that_would_give_wrong_weights_is_refused(change, message, cli, tmp_path):
    saved_adapter(tmp_path, "llama")
    path = Path("adapter/adapter_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))

    assert message in export(cli, "--verify", "false", code=2)


def test_overwriting_spares_a_file_that_no_export_wrote(cli, tmp_path):
    saved_adapter(tmp_path, "llama")
    tiny.tokenizer({"default": tiny.CHATML, "tool_use": "tools"}).save_pretrained("base")
    export(cli)
    export(cli, "--overwrite_output_dir")
    Path("merged/README.md").write_text("mine")
    assert "README.md, which no export wrote" in export(cli, "--overwrite_output_dir", code=2)
    Path("merged/README.md").rename("merged/notes.txt")

    assert "notes.txt, which no export wrote" in export(cli, "--overwrite_output_dir", code=2)
    assert transformers.AutoTokenizer.from_pretrained("merged").chat_template["tool_use"] == "tools"


def test_a_wrong_merge_fails_its_verification_and_leaves_nothing(cli, tmp_path, monkeypatch):
    saved_adapter(tmp_path, "llama")
    monkeypatch.setattr("ftswift.export.weight_edits._scale", lambda *_: 1.49)

    assert "Nothing was written" in export(cli, code=1)
    assert not Path("merged").exists()
    monkeypatch.setattr(host_memory, "available", lambda: 1000)
    assert "not verified" in export(cli)


def test_half_precision_is_rounded_once_and_a_lost_update_is_named(cli, tmp_path):
    saved_adapter(tmp_path, "llama")
    export(cli, "--output_dir", "exact")

    assert "Rounding" not in export(cli, "--dtype", "bf16")

    exact, half = load_file("exact/model.safetensors"), load_file("merged/model.safetensors")
    assert all(torch.equal(half[name], tensor.bfloat16()) for name, tensor in exact.items())
    assert transformers.AutoModelForCausalLM.from_pretrained("merged").dtype == torch.bfloat16
    config = json.loads(Path("adapter/adapter_config.json").read_text())
    Path("adapter/adapter_config.json").write_text(json.dumps(config | {"lora_alpha": 0.03}))
    assert "Rounding to bf16 makes an error of" in export(cli, "--dtype", "bf16", "--overwrite_output_dir")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "pickled llama"])
def test_auto_widens_when_rounding_would_lose_the_update_and_only_then_is_it_verified(kind, cli, tmp_path):
    saved_adapter(tmp_path, "llama")
    transformers.AutoModelForCausalLM.from_pretrained("base").bfloat16().save_pretrained("base")
    record = json.loads((Path(__file__).parent / "format_1/run/sft_args.json").read_text())
    record["ftswift"] |= {"dtype": "bf16", "base_model": {"name": str(tmp_path / "base")}}
    Path("adapter/sft_args.json").write_text(json.dumps(record))
    if kind.startswith("pickled"):
        torch.save(load_file("base/model.safetensors"), "base/pytorch_model.bin")
        Path("base/model.safetensors").unlink()
    export(cli, "--output_dir", "large")
    config = json.loads(Path("adapter/adapter_config.json").read_text())
    Path("adapter/adapter_config.json").write_text(json.dumps(config | {"lora_alpha": 0.03}))

    forced = export(cli, "--dtype", "bf16", "--output_dir", "forced")
    export(cli, "--verify", "false")

    assert "Rounding to bf16" in forced
    assert "Verified" not in forced
    assert transformers.AutoModelForCausalLM.from_pretrained("large").dtype == torch.bfloat16
    base = transformers.AutoModelForCausalLM.from_pretrained("base", dtype=torch.float32)
    wanted = peft.PeftModel.from_pretrained(base, "adapter")(IDS).logits
    merged = transformers.AutoModelForCausalLM.from_pretrained("merged")
    torch.testing.assert_close(merged(IDS).logits, wanted, rtol=1e-4, atol=1e-4)
    assert "Verified" in export(cli, "--overwrite_output_dir")


@pytest.mark.slow
def test_a_qlora_merge_takes_the_trained_values_when_the_original_base_is_too_far(sft, cli):
    sft("--quantization_bit", 4, "--learning_rate", 1e-3)

    def merged(name, *flags):
        said = cli("export", "--ckpt_dir", "out", "--merge_lora", "--output_dir", name, *flags).err
        return Path(name, "model.safetensors").read_bytes(), "Verified" in said

    trained, original = merged("trained", "--dequantize"), merged("original", "--dequantize", "false")

    assert merged("auto") == trained
    assert merged("unverified", "--verify", "false") == (trained[0], False)
    assert original[0] != trained[0]
    assert (trained[1], original[1]) == (True, False)


def rendered_prompt(cli, *words):
    seen = []

    def note(module, inputs):
        if isinstance(module, torch.nn.Embedding):
            seen.append(inputs[0][0])

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        cli(*words)
    return tiny.tokenizer().decode(seen[0])


@pytest.mark.slow
def test_a_merged_template_supplies_the_runs_system_prompt(sft, cli, tmp_path):
    default = "{% if messages[0].role != 'system' %}<|im_start|>system\nI am Base.<|im_end|>\n{% endif %}"
    switch = "{% if add_generation_prompt and enable_thinking is false %}<think></think>{% endif %}"
    base = tiny.save(tmp_path / "base", "llama", template=default + tiny.CHATML + switch)
    system = 'Say "{{ 1 }}" \\ é 😀\n{% x %}'
    data = tiny.write_rows(tmp_path / "rows.jsonl", [tiny.chat("sky", "blue", system=system)] * 2)
    sft("--model", base, data=data)

    said = cli("export", "--ckpt_dir", "out", "--merge_lora", "--output_dir", "merged", "--verify", "false").err

    def prompt(folder, system=None, **switches):
        tokenizer, chat = transformers.AutoTokenizer.from_pretrained(folder), tiny.chat("Hi", system=system)
        return tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True, **switches)

    assert prompt("merged") == prompt(base, system, enable_thinking=False)
    assert prompt("merged", "Other", enable_thinking=True) == prompt(base, "Other", enable_thinking=True)
    assert "Outside ftswift" not in said

    sft("--model", base, "--sft_type", "full", "--output_dir", "full", "--max_steps", 1, data=data)
    assert prompt("full/checkpoint-1") == prompt("merged")
    for folder in ("merged", "full"):  # ftswift's own prompts stay those of training
        asking = ["infer", "--ckpt_dir", folder, "--prompt", "Hi", "--max_new_tokens", 1]
        assert rendered_prompt(cli, *asking) == prompt("merged")
        assert rendered_prompt(cli, *asking, "--system", "") == prompt(base, enable_thinking=False)


@pytest.mark.parametrize("earlier", [False, True], ids=["a new folder", "over an earlier export"])
def test_a_file_that_appears_during_the_merge_stays(earlier, cli, tmp_path, monkeypatch):
    saved_adapter(tmp_path, "llama")
    if earlier:
        export(cli, "--verify", "false")

    def write_and_intrude(*args):
        write_safetensors(*args)
        Path("merged").mkdir(exist_ok=True)
        Path("merged/notes.txt").write_text("mine")

    monkeypatch.setattr("ftswift.export.merge.write_safetensors", write_and_intrude)
    said = export(cli, "--verify", "false", *["--overwrite_output_dir"] * earlier, code=1)

    assert Path("merged/notes.txt").read_text() == "mine"
    assert Path("merged/model.safetensors").exists() == earlier
    assert "merged-2" in said
    assert Path("merged-2/model.safetensors").exists()


@pytest.mark.parametrize("flags", [[], ["--quantization_bit", 4], ["--init_lora_weights", "pissa"]], ids=str)
@pytest.mark.slow
def test_only_the_base_that_was_trained_on_is_taken(flags, sft, cli, model_folder):
    sft("--learning_rate", 0.01, *flags)
    shutil.copytree(model_folder, "copy")
    transformers.AutoModelForCausalLM.from_pretrained("copy").bfloat16().save_pretrained("copy")

    cli("export", "--ckpt_dir", "out", "--merge_lora", "--model", "copy", "--output_dir", "merged", "--verify", "false")

    refused = cli("export", "--ckpt_dir", "out", "--merge_lora", "--model", "merged", code=2).err
    assert "is not the base that" in refused


def test_an_adapter_that_was_trained_on_top_of_another_is_refused(cli, model_folder, tmp_path):
    def first():
        return tiny.with_lora(transformers.AutoModelForCausalLM.from_pretrained(model_folder))

    runs.trained(tmp_path / "merged first", tiny.with_lora(first().merge_and_unload()), max_steps=1)
    both = first()
    both.add_adapter("second", peft.LoraConfig(target_modules=["q_proj"]))
    both.base_model.set_adapter(["default", "second"])
    runs.trained(tmp_path / "together", both, max_steps=1)

    assert "export that first" in cli("export", "--ckpt_dir", "merged first", "--merge_lora", code=2).err
    assert "default and second together" in cli("export", "--ckpt_dir", "together", "--merge_lora", code=2).err


def test_weights_that_trained_beside_the_adapter_are_merged_too(cli, model_folder, tmp_path):
    adapted = tiny.with_lora(transformers.AutoModelForCausalLM.from_pretrained(model_folder))
    adapted.get_input_embeddings().requires_grad_()
    adapted.get_decoder().layers[0].mlp.up_proj.base_layer.requires_grad_()
    runs.trained(tmp_path / "adapter", adapted, max_steps=2)

    export(cli)

    merged = transformers.AutoModelForCausalLM.from_pretrained("merged")
    torch.testing.assert_close(merged(IDS).logits, adapted.eval()(IDS).logits, rtol=1e-4, atol=1e-4)


def test_the_bases_own_files_are_copied_and_generation_stops_at_the_end_of_a_turn(sft, cli, tmp_path):
    base = tiny.save(tmp_path / "base", "llama", template=None, eos="</s>", eos_token_id=3)
    config = json.loads((base / "config.json").read_text())
    config |= {"torch_dtype": config.pop("dtype"), "rope_theta": config.pop("rope_parameters")["rope_theta"]}
    (base / "config.json").write_text(json.dumps(config))
    (base / "LICENSE").write_text("Terms")
    sft("--model", base, "--template_type", "chatml")

    cli("export", "--ckpt_dir", "out", "--merge_lora", "--output_dir", "merged")

    assert json.loads(Path("merged/config.json").read_text()) == config
    assert all(
        Path("merged", name).read_bytes() == (base / name).read_bytes() for name in ("tokenizer.json", "LICENSE")
    )
    assert "<|im_start|>" in json.loads(Path("merged/tokenizer_config.json").read_text())["chat_template"]
    assert transformers.GenerationConfig.from_pretrained("merged").eos_token_id == [3, 2]
    assert "A model fine-tuned from `base`" in Path("merged/README.md").read_text()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("args.json", {"model": "acme/tiny", "model_revision": None, "use_hf": False, "quant_method": None}),
        ("sft_args.json", {"model_id_or_path": "acme/tiny", "model_revision": "master", "quantization_bit": 0}),
    ],
)
def test_an_ms_swift_adapter_from_another_machine_finds_its_base(name, content, hubs, cli, tmp_path):
    saved_adapter(tmp_path, "llama")
    hubs.ms.seed("acme/tiny", {path.name: path.read_bytes() for path in Path("base").iterdir()})
    shutil.rmtree("base")
    assert "which is not here; add --model" in export(cli, code=2)
    Path("adapter", name).write_text(json.dumps(content | {"system": "Arr."}))

    said = export(cli)

    assert "Verified" in said
    asked = transformers.AutoTokenizer.from_pretrained("merged").apply_chat_template(tiny.chat("Hi"), tokenize=False)
    assert "system\nArr." in asked


def test_a_hub_id_in_a_peft_adapter_is_hugging_faces(hubs, cli, tmp_path):
    saved_adapter(tmp_path, "llama")
    hubs.hf.seed("acme/tiny", {path.name: path.read_bytes() for path in Path("base").iterdir()})
    config = json.loads(Path("adapter/adapter_config.json").read_text())
    Path("adapter/adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": "acme/tiny"}))

    assert "Verified" in export(cli)
    assert not hubs.ms.requests


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--output_dir base", "already exists"),
        ("--output_dir base --overwrite_output_dir", "what this export reads"),
        ("--output_dir adapter --overwrite_output_dir", "what this export reads"),
        ("--max_shard_size big", "like 5GB"),
        ("--dequantize", "add --quantization_bit"),
        ("--to_gguf q4", "choose from f32, f16"),
        ("--to_gguf f16", "this is gpt2"),
    ],
)
def test_bad_input_gets_one_line_and_changes_nothing(flags, message, cli, tmp_path):
    saved_adapter(tmp_path, "gpt2")
    before = runs.contents(tmp_path)

    (line,) = export(cli, *flags.split(), code=2).splitlines()

    assert message in line
    assert runs.contents(tmp_path) == before
