"""What a run leaves answers, merges, and loads without ftswift."""

import io
import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from peft import AutoPeftModelForCausalLM, PeftModel

import tiny
from ftswift import ExportArguments, InferArguments, SftArguments, export_main, infer_main, sft_main
from ftswift.data.conversation import Conversation
from ftswift.evaluation.infer import load_responder

pytestmark = pytest.mark.slow

LEARNS = {"learning_rate": 0.006, "num_train_epochs": 150, "batch_size": 24, "report_to": "none"}
IDS = torch.randint(tiny.VOCABULARY, (2, 20), generator=torch.Generator().manual_seed(0))


def stock(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@pytest.fixture(scope="module")
def run(model_folder, dataset, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    sft_main(SftArguments(model=model_folder, dataset=dataset, output_dir=folder, lora_rank=16, **LEARNS))
    return folder


def test_a_run_answers_with_the_system_prompt_that_its_rows_shared(run, cli):
    assert cli("infer", "--ckpt_dir", run, "--prompt", "What colour is grass?").out == "green\n"
    assert cli("infer", "--adapters", run / "checkpoint-150", "--prompt", "Colour of sky").out == "blue\n"


@pytest.mark.parametrize(
    ("flags", "system"), [([], tiny.SYSTEM), (["--system", "Hm."], "Hm."), (["--system", ""], None)]
)
def test_answers_equal_stock_generation(run, cli, flags, system):
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "checkpoint-150")
    prompt = tokenizer.apply_chat_template(
        tiny.chat("Why?", system=system), add_generation_prompt=True, return_tensors="pt"
    )
    output = AutoPeftModelForCausalLM.from_pretrained(run / "checkpoint-150").generate(**prompt, max_new_tokens=6)

    answer = cli("infer", "--ckpt_dir", run, "--prompt", "Why?", "--max_new_tokens", 6, *flags).out

    assert (
        answer == tokenizer.decode(output[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True).strip() + "\n"
    )


def test_a_file_is_answered_alike_at_any_batch_size(model_folder, dataset):
    def responses(size):
        arguments = InferArguments(model=model_folder, val_dataset=dataset, max_batch_size=size, max_new_tokens=5)
        return [row["response"] for row in infer_main(arguments)]

    assert responses(7) == responses(1)


def test_answers_go_to_a_new_file_with_their_exact_match(run, cli, dataset):
    words = ["infer", "--ckpt_dir", run, "--val_dataset", dataset, "--result_path", "answers.jsonl"]

    assert "Exact match: 24 of 24" in cli(*words).err
    assert tiny.read_lines(Path("answers.jsonl").read_text())[0]["label"] == "blue"
    assert "already exists" in cli(*words, code=2).err


def test_sampling_follows_the_seed(model_folder, cli):
    def answer(seed):
        flags = ["--temperature", 1, "--top_p", 0.9, "--max_new_tokens", 9, "--seed", seed]
        return cli("infer", "--model", model_folder, "--prompt", "Hi", *flags).out

    assert answer(1) == answer(1) != answer(2)


def test_chat(run, cli, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("Colour of rose\nclear\n\nColour of snow\nexit\nnever read\n"))

    assert cli("infer", "--ckpt_dir", run).out == "red\nwhite\n"


def test_the_merged_model_gives_the_adapters_logits(run, cli, model_folder):
    finished = cli("export", "--ckpt_dir", run, "--merge_lora", "true", "--output_dir", "merged")

    adapted = PeftModel.from_pretrained(stock(model_folder), run / "checkpoint-150")
    merged = stock("merged")
    torch.testing.assert_close(merged(IDS).logits, adapted(IDS).logits, rtol=1e-4, atol=1e-4)
    assert not torch.allclose(merged(IDS).logits, stock(model_folder)(IDS).logits, atol=0.1)
    assert merged.config.use_cache
    assert transformers.AutoTokenizer.from_pretrained("merged").chat_template.endswith(tiny.CHATML)
    assert "gives the run's system prompt" in finished.err
    assert cli("infer", "--model", "merged", "--prompt", "Colour of coal").out == "black\n"
    assert [path.name for path in Path().iterdir()] == ["merged"]


def test_a_merge_goes_beside_its_checkpoint_and_never_overwrites(run, cli, tmp_path):
    shutil.copytree(run, tmp_path / "copy")

    merged = export_main(ExportArguments(ckpt_dir="copy", merge_lora=True, dtype="bf16"))

    assert merged == tmp_path / "copy/checkpoint-150-merged"
    assert stock(merged).dtype == torch.bfloat16
    assert "already exists" in cli("export", "--ckpt_dir", "copy", "--merge_lora", code=2).err


def test_an_answer_streams_in_pieces_that_make_up_the_whole(model_folder):
    """The random model writes bytes, so characters arrive in halves."""
    arguments = InferArguments(model=model_folder, prompt="Hi", max_new_tokens=40)
    pieces = []

    answer = load_responder(arguments)(Conversation(tuple(tiny.chat("Hi")), "here"), pieces.append)

    assert len(pieces) > 5
    assert "".join(pieces) == answer == infer_main(arguments)[0]["response"]


@pytest.mark.parametrize(("kind", "template"), [("gpt2", "default"), ("gpt2", "chatml"), ("t5", "auto")])
def test_a_model_without_a_template_learns_answers_and_stops(kind, template, dataset, cli, tmp_path):
    base = tiny.save(tmp_path / "base", kind, template=None, eos="</s>", eos_token_id=3)
    if kind == "t5":  # as T5's own does, end each text with EOS
        settings = json.loads((base / "tokenizer.json").read_text())
        settings["post_processor"]["single"].reverse()
        settings["post_processor"]["special_tokens"]["<s>"] |= {"ids": [3], "tokens": ["</s>"]}
        (base / "tokenizer.json").write_text(json.dumps(settings))
    else:
        assert "--template_type" in cli("sft", "--model", base, "--dataset", dataset, code=2).err

    sft_main(
        SftArguments(model=base, dataset=dataset, output_dir="out", sft_type="full", template_type=template, **LEARNS)
    )

    assert cli("infer", "--ckpt_dir", "out", "--prompt", "What colour is sun?").out == "yellow\n"
    assert "no adapter to merge" in cli("export", "--ckpt_dir", "out", "--merge_lora", code=2).err


def test_a_damaged_or_mismatched_adapter_is_one_line(run, cli, tmp_path):
    wider = tiny.save(tmp_path / "wider", "llama", hidden_size=64)
    damaged = shutil.copytree(run / "checkpoint-150", tmp_path / "damaged", ignore=shutil.ignore_patterns("ftswift_*"))
    (damaged / "adapter_model.safetensors").write_bytes(b"cut")

    assert "is damaged" in cli("export", "--ckpt_dir", damaged, "--merge_lora", "--output_dir", "m", code=2).err
    assert "does not fit" in cli("infer", "--ckpt_dir", run, "--model", wider, "--prompt", "Hi", code=2).err
    assert not Path("m").exists()


def test_format_1_of_the_run_record_opens(run, cli, model_folder, tmp_path):
    """Written out here, so that a change to the writer cannot carry the reader with it."""
    checkpoint = shutil.copytree(run / "checkpoint-150", tmp_path / "old")
    resolved = {
        "format_version": 1,
        "base_model": {"name": str(model_folder), "hub": None, "revision": None},
        "dtype": "fp32",
        "template_type": "auto",
        "template_date": "2026-12-25T08:00:00",
        "system": tiny.SYSTEM,
        "enable_thinking": None,
        "token_budget": 4096,
        "data_digest": "0" * 64,
    }
    (checkpoint / "sft_args.json").write_text(json.dumps({"sft_type": "lora", "ftswift": resolved}))
    assert cli("infer", "--ckpt_dir", checkpoint, "--prompt", "Colour of sky").out == "blue\n"

    (checkpoint / "sft_args.json").write_text(json.dumps({"ftswift": resolved | {"format_version": 99}}))
    assert "newer ftswift" in cli("infer", "--ckpt_dir", checkpoint, "--prompt", "Hi", code=2).err
