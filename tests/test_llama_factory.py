"""Jobs that were written for LLaMA-Factory run with its defaults, or say why not."""

import json
from pathlib import Path

import pytest
from safetensors.torch import load_file

import tiny
from ftswift.arguments.command_line import as_arguments, to_typed_command_line
from ftswift.arguments.llama_factory import training_arguments
from ftswift.utils.json_files import read_json

INFO = {
    "alpaca": {"file_name": "alpaca.json"},
    "quiz": {"file_name": "quiz.jsonl", "columns": {"prompt": "Frage", "response": "Antwort"}},
    "chats": {
        "file_name": "chats.jsonl",
        "formatting": "sharegpt",
        "columns": {"messages": "messages"},
        "tags": {"role_tag": "role", "content_tag": "content", "user_tag": "user", "assistant_tag": "assistant"},
    },
    "books": {"file_name": "quiz.jsonl", "columns": {"prompt": "Frage"}},
    "remote": {"hf_hub_url": "me/rows", "ms_hub_url": "wo/rows", "split": "test", "num_samples": 5},
    "pairs": {"file_name": "pairs.json", "ranking": True, "columns": {"chosen": "good", "rejected": "bad"}},
    "rated": {"file_name": "pairs.json", "columns": {"response": "good", "kto_tag": "liked"}},
    "odd": {"file_name": "chats.jsonl", "formatting": "sharegpt", "tags": {"user_tag": "customer"}},
    "bare": "alpaca.json",
    "listed": {"file_name": "alpaca.json", "columns": ["instruction"]},
}
JOB = """
model_name_or_path: {model}
stage: sft
do_train: true
finetuning_type: lora
lora_rank: 4
lora_target: q_proj, v_proj
dataset: alpaca, quiz,chats
template: qwen
cutoff_len: 128
max_samples: 4
overwrite_cache: true
output_dir: saves/run
plot_loss: true
report_to: none
ddp_timeout: 180000000
freeze_vision_tower: true
resume_from_checkpoint: null
cache_dir: downloads
use_badam: false
enable_thinking: true
"""


@pytest.fixture(autouse=True)
def job(cli, model_folder, monkeypatch):
    monkeypatch.delenv("USE_MODELSCOPE_HUB", raising=False)
    Path("data").mkdir()
    Path("data/dataset_info.json").write_text(json.dumps(INFO))
    pairs = tiny.COLOURS.items()
    Path("data/alpaca.json").write_text(
        json.dumps([{"instruction": "Colour", "input": q, "output": a} for q, a in pairs])
    )
    Path("data/quiz.jsonl").write_text("".join(json.dumps({"Frage": q, "Antwort": a}) + "\n" for q, a in pairs))
    tiny.write_rows(Path("data/chats.jsonl"), tiny.colour_rows())
    Path("job.yaml").write_text(JOB.format(model=model_folder))


def test_a_job_trains_with_their_defaults_resumes_and_merges(cli, model_folder):
    said = cli("train", "job.yaml", "lora_rank=2").err

    flags = read_json(Path("saves/run/sft_args.json"))
    expected = {"learning_rate": 5e-5, "lr_scheduler_type": "linear", "weight_decay": 0, "adam_beta2": 0.999}
    assert flags.items() >= (expected | {"lora_rank": 2, "lora_alpha": 4, "warmup_ratio": 0, "max_length": 128}).items()
    adapter = load_file("saves/run/checkpoint-6/adapter_model.safetensors")  # 3 epochs of 3 x 4 rows, 8 to a step
    assert {name.split(".")[-3] for name in adapter} == {"q_proj", "v_proj"}
    (line,) = [line for line in said.splitlines() if "Accepted without effect" in line]
    assert all(key in line for key in ("template", "overwrite_cache", "plot_loss", "ddp_timeout"))

    assert "at step 6 of 8" in cli("sft", "job.yaml", "lora_rank=2", "num_train_epochs=4").err

    merge = f"model_name_or_path: {model_folder}\nadapter_name_or_path: saves/run\ntemplate: qwen\nexport_dir: merged\n"
    Path("merge.yaml").write_text(merge + "export_size: 5\nexport_device: cpu\nexport_legacy_format: false\n")
    cli("export", "merge.yaml")
    assert load_file("merged/model.safetensors").keys() == load_file(f"{model_folder}/model.safetensors").keys()


def test_each_data_set_is_read_by_its_own_columns_from_its_first_rows(cli):
    args = training_arguments(["job.yaml"])

    shown = cli("data", *args.dataset, "--columns", *args.columns, "--max_samples", 1).out

    first = [tiny.chat("Colour\nsky", "blue"), tiny.chat("sky", "blue"), tiny.colour_rows()[0]]
    assert [row["messages"] for row in tiny.read_lines(shown)] == first


def test_pretraining_reads_the_prompt_column_as_text(cli):
    cli("train", "job.yaml", "stage=pt", "dataset=books", "--max_steps", 1)

    assert read_json(Path("saves/run/sft_args.json"))["columns"] == ["frage=text"]


def test_a_hub_data_set_is_on_hugging_face_unless_their_variable_says_modelscope(monkeypatch):
    assert training_arguments(["job.yaml", "dataset=remote"]).dataset == ("hf:me/rows::test#5",)
    monkeypatch.setenv("USE_MODELSCOPE_HUB", "1")
    assert training_arguments(["job.yaml", "dataset=remote"]).dataset == ("ms:wo/rows::test#5",)


def test_launched_ranks_get_the_same_run():
    args = training_arguments(["job.yaml", "nproc_per_node=2"])

    assert as_arguments(type(args), to_typed_command_line(args)).to_dict() == args.to_dict()
    assert (args.defaults, args.ddp_timeout) == ("llama-factory", 180000000)


@pytest.mark.parametrize(
    ("overrides", "parts"),
    [
        ("stage=ppo", ["The stage ppo is not offered"]),
        ("dataset=alpaka", ["no data set 'alpaka'. Did you mean alpaca?"]),
        ("dataset=pairs", ["'pairs' in data/dataset_info.json is preference data"]),
        ("dataset=odd", ["the user_tag 'customer'"]),
        ("dataset=bare", ["is not an object"]),
        ("dataset=listed", ["has the columns ['instruction']; give an object"]),
        ("mask_history=ture", ["mask_history is 'ture'"]),
        ("mask_history=true train_on_prompt=true", ["keep one"]),
        ("dataset_dir=nowhere", ["nowhere/dataset_info.json is missing"]),
        ("cutoff_len=long", ["--cutoff_len is 'long'"]),
        ("use_apollo=true use_eaft_loss=true", ["--use_apollo is not offered", "--use_eaft_loss is not offered"]),
        ("use_kt=true tool_format=qwen", ["KTransformers", "--tool_format is not offered"]),
        ("train_from_scratch=true", ["--train_from_scratch is not offered"]),
        ("stage=dpo dataset=pairs pref_bco_weight=0.1", ["list bco_pair in --loss_type"]),
    ],
)
def test_what_is_not_offered_is_named(overrides, parts, cli):
    (line,) = cli("train", "job.yaml", *overrides.split(), code=2).err.splitlines()

    assert all(part in line for part in parts)


def test_their_mix_and_rope_scaling_become_our_flags():
    def translated(*overrides):
        args = training_arguments(["job.yaml", *overrides])
        return args.interleave_prob, args.stopping_strategy, args.max_model_len

    assert translated("mix_strategy=interleave_under") == ((1, 1, 1), "first_exhausted", None)
    assert translated("mix_strategy=interleave_over", "interleave_probs=0.5,0.3,0.2", "rope_scaling=yarn") == (
        (0.5, 0.3, 0.2),
        "all_exhausted",
        128,
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("stage=dpo pref_beta=0.3 pref_loss=hinge", {"rlhf_type": "dpo", "beta": 0.3, "loss_type": ["hinge"]}),
        ("stage=dpo pref_loss=simpo", {"rlhf_type": "simpo", "beta": 0.1, "simpo_gamma": 0.5, "cpo_alpha": 0}),
        ("stage=kto dataset=rated kto_chosen_weight=2", {"rlhf_type": "kto", "desirable_weight": 2}),
        ("stage=rm", {"rlhf_type": "rm", "num_train_epochs": 3}),
    ],
)
def test_a_preference_stage_trains_with_its_keys(overrides, expected, cli):
    rows = [{"instruction": q, "good": a, "bad": "none", "liked": len(a) > 4} for q, a in tiny.COLOURS.items()]
    Path("data/pairs.json").write_text(json.dumps(rows))

    cli("train", "job.yaml", "dataset=pairs", *overrides.split())

    record = read_json(Path("saves/run/checkpoint-3/sft_args.json"))
    assert {name: record[name] for name in expected} == expected


V1_JOB = """
model: {model}
peft_config: {{name: lora, r: 2, target_modules: [q_proj]}}
kernel_config: {{name: auto}}
dist_config: {{name: fsdp2, dcp_path: null}}
train_dataset: sets.yaml
micro_batch_size: 2
global_batch_size: 4
num_train_epochs: 1
output_dir: saves/v1
"""


@pytest.mark.slow
def test_a_job_for_the_v1_engine_trains_with_that_engines_defaults_and_merges(cli, model_folder):
    Path("v1.yaml").write_text(V1_JOB.format(model=model_folder))
    Path("sets.yaml").write_text("chats: {path: data/chats.jsonl, source: local, size: 12}\n")
    Path("merge.yaml").write_text("peft_config: {name: lora, adapter_name_or_path: saves/v1, export_dir: merged}\n")

    cli("sft", "v1.yaml")
    cli("export", "merge.yaml")

    expected = {"learning_rate": 1e-4, "lr_scheduler_type": "constant", "weight_decay": 0.01, "lora_alpha": 16}
    assert read_json(Path("saves/v1/sft_args.json")).items() >= expected.items()
    adapter = load_file("saves/v1/checkpoint-3/adapter_model.safetensors")  # 12 rows, 4 to a step
    assert {(name.split(".")[-3], min(weight.shape)) for name, weight in adapter.items()} == {("q_proj", 2)}
    assert Path("merged/model.safetensors").is_file()
    assert "a multiple of micro_batch_size" in cli("sft", "v1.yaml", "global_batch_size=3", code=2).err
