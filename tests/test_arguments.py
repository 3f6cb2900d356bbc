"""Flags, config files and help."""

import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

import tiny
from ftswift import ExportArguments, InferArguments, InputError, SftArguments
from ftswift.arguments.command_line import as_arguments
from ftswift.arguments.commands import DataArguments
from ftswift.arguments.option import Resume, option
from ftswift.arguments.train import TrainArguments
from ftswift.utils.secrets import without_secrets

REQUIRED = ["--model", "m", "--dataset", "d"]
COMMANDS = {"sft": SftArguments, "infer": InferArguments, "export": ExportArguments, "data": DataArguments}
# As released. Moving a flag changes which stored runs resume.
RESUME_RULES = {
    Resume.FIXED_BY_WEIGHTS: """
        sft_type new_special_tokens lora_rank lora_alpha lora_target_modules lora_modules_to_save use_dora
        target_parameters use_rslora init_lora_weights freeze_vit tune_mm_mlp_adapter use_im_start_end freeze_aligner
        task_type num_labels problem_type freeze_llm target_regex
    """,
    Resume.FIXED: """
        quantization_bit bnb_4bit_quant_type bnb_4bit_comp_dtype bnb_4bit_use_double_quant streaming
        shuffle_buffer_size dataset_test_ratio enable_thinking freeze_parameters additional_trainable_parameters
        max_pixels pretrain_mm_mlp_adapter train_sampler_random group_by_length train_sampling_strategy
        dataloader_drop_last group_by_modality_length learning_rate optim optim_args weight_decay adam_beta1
        adam_beta2 adam_epsilon lora_lr_ratio lora_embedding_lr module_lr mm_projector_lr vit_lr
        learning_rate_new_params use_galore galore_rank galore_target_modules galore_update_proj_gap galore_scale
        galore_proj_type galore_with_embedding galore_optim_per_parameter metric_for_best_model greater_is_better
        seed data_seed freeze_parameters_regex trainable_parameters_regex
        rope_scaling max_model_len interleave_prob stopping_strategy enable_channel_loss enable_dft_loss
    """,
    Resume.SHAPES_DATA: """
        dataset_seed columns encoding allow_val_overlap system template_type train_on split_turns max_length
        truncation_strategy model_name model_author max_samples dataset_shuffle ignore_empty_think
    """,
    Resume.PER_COMMAND: """
        repeat_run overwrite_hub_tag
        trust_remote_code output_dir overwrite_output_dir resume_from_checkpoint ignore_data_skip resume_only_model
        dry_run local_rank adapters defaults add_version
    """,
    Resume.FREE: """
        hub_tag
        model model_revision use_hf check_model dtype attn_impl device_map dataset skip_bad_rows dataset_num_proc
        val_dataset lora_dropout batch_size gradient_accumulation_steps eval_batch_size dataloader_num_workers
        dataloader_prefetch_factor dataloader_persistent_workers dataloader_pin_memory num_train_epochs max_steps
        lr_scheduler_type lr_scheduler_kwargs warmup_ratio warmup_steps max_grad_norm label_smoothing_factor
        neftune_noise_alpha fast_path token_budget gradient_checkpointing eval_strategy eval_steps eval_delay
        eval_on_start load_best_model_at_end early_stopping_patience predict_with_generate max_new_tokens
        eval_metrics skip_loss_eval action_dim action_terminator eval_trajectories hist_len only_vis_eval
        save_strategy save_steps save_total_limit save_only_model save_minutes save_safetensors
        checkpoint_format async_save router_aux_loss_coef create_checkpoint_symlink
        temperature top_k top_p repetition_penalty num_beams do_sample stop_words
        additional_saved_files save_eos_token push_to_hub hub_model_id hub_private_repo hub_revision
        push_hub_strategy push_timeout logging_strategy logging_steps report_to run_name project disable_tqdm
        log_level include_num_input_tokens_seen skip_memory_metrics full_determinism use_cpu bf16 fp16 tf32
        torch_compile torch_compile_backend torch_compile_mode torch_empty_cache_steps nproc_per_node backend fsdp
        fsdp_num deepspeed ddp_timeout ddp_backend ddp_find_unused_parameters hub_token
    """,
}


def test_spellings_of_a_flag():
    args = as_arguments(
        SftArguments,
        [
            *(
                "--model=m",
                "--dataset",
                "a",
                "b",
                "--dataset",
                "c#5",
                "--train-type",
                "LoRA",
                "--learning_rate",
                "2e-4",
            ),
            *("--group_by_length", "--fast_path", "False", "--torch_dtype", "bfloat16", "--save_total_limit", "-1"),
            *("--system", "--be brief, 100%"),
        ],
    )

    assert (args.model, args.dataset, args.sft_type, args.learning_rate) == ("m", ("a", "b", "c#5"), "lora", 2e-4)
    assert (args.group_by_length, args.fast_path, args.dtype, args.save_total_limit) == (True, False, "bf16", -1)
    assert args.system == "--be brief, 100%"


def test_python_keywords_take_paths_and_aliases():
    args = SftArguments(model=Path("m"), dataset=Path("d.jsonl"), per_device_train_batch_size=4)

    assert (args.model, args.dataset, args.batch_size) == ("m", ("d.jsonl",), 4)
    with pytest.raises(InputError, match="Did you mean --lora_rank"):
        SftArguments(model="m", dataset="d", lora_rnak=4)


@pytest.mark.parametrize(
    "text",
    [
        "learning_rate: 1e-4\nsave_strategy: no\nsystem: 007\nlora-rank: 4\nlr_scheduler_kwargs: {min_lr: 1e-6}\n",
        '{\n\t"learning_rate": 1e-4, "save_strategy": "no", "system": "007", "lora_rank": 4, "run_name": null,\n'
        '\t"lr_scheduler_kwargs": {"min_lr": 1e-6}}',
    ],
    ids=["yaml", "json"],
)
def test_a_config_file_is_typed_by_its_options_and_flags_override_it(text, tmp_path):
    (tmp_path / "run").write_text(text, encoding="utf-8-sig")

    args = as_arguments(SftArguments, [*REQUIRED, "--lora_rank", "16", "--config", str(tmp_path / "run")])

    assert (args.learning_rate, args.save_strategy, args.system, args.lora_rank) == (1e-4, "no", "007", 16)
    assert args.lr_scheduler_kwargs == {"min_lr": 1e-6}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--lora_rank 0", "at least 1"),
        ("--lora_rank 1.5", "a whole number"),
        ("--learning_rate nan", "a number"),
        ("--fast_path maybe", "true or false"),
        ("--sft_type qlora", "choose from lora, full"),
        ("--max_length", "expected one argument"),
        ("--system be brief", "'brief' belongs to no flag"),
        ("--use_ray true", "not offered"),
        ("--sft_type full --lora_rank 4", "--lora_rank has no effect"),
        ("--early_stopping_patience 2", "no effect without --val_dataset"),
        ("--val_dataset v --dataset_test_ratio 0.1", "give one"),
        ("--bf16 --dtype fp32", "disagree"),
        ("--fast_path false --token_budget 9", "no effect"),
    ],
)
def test_a_flag_that_cannot_take_effect_is_refused(flags, message):
    with pytest.raises(InputError, match=message):
        as_arguments(SftArguments, REQUIRED + flags.split())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--per_device_train_batch_size 0", "--per_device_train_batch_size is 0"),
        ("--lora-rank=x", "--lora-rank is 'x'"),
        ("--max-length", "--max-length: expected one argument"),
        ("--train_type full --lora-rank 4", "--lora-rank has no effect with --train_type full;"),
        ("--config run.yaml --lora_rank 4", "--lora_rank has no effect with --tuner_type full;"),
        ("--train_type=--sft_type", "--train_type is '--sft_type'"),
        ("--resume-from-checkpoint gone", "--resume-from-checkpoint gone: no such folder"),
    ],
)
def test_an_error_names_a_flag_as_it_was_typed(flags, message, sft):
    Path("run.yaml").write_text("tuner_type: full")

    assert message in sft(*flags.split(), code=2).err


def test_respelling_leaves_the_users_paths_and_text_alone():
    args = SftArguments(model="m", dataset="my --sft_type rows.jsonl", train_type="full")
    kept = "my --sft_type rows.jsonl, a/--sft_type and --sft_type.txt have 'a --sft_type b'. The run's"

    with pytest.raises(InputError) as raised, args.flags_as_typed():
        raise InputError(f"{kept} rows don't suit --sft_type.")

    assert str(raised.value) == f"{kept} rows don't suit --train_type."


def test_two_names_of_one_flag_are_both_named():
    with pytest.raises(InputError, match="--sft_type is another name for --train_type"):
        SftArguments(model="m", dataset="d", train_type="full", sft_type="lora")


@pytest.mark.parametrize(
    ("name", "hidden"),
    [
        *[("hub_token", True), ("push_to_hub_token", True), ("use_auth_token", True), ("wandb_token", True)],
        *[("videos_token", True), ("eos_token", False), ("pad_token", False), ("save_eos_token", False)],
        ("token_budget", False),
    ],
)
def test_a_setting_is_secret_by_its_name_unless_it_is_a_tokenizers(name, hidden):
    assert without_secrets({name: "x"}) == ({} if hidden else {name: "x"})


def test_the_flags_that_pass_through_exist_in_the_installed_transformers():
    fields = {field.name for field in dataclasses.fields(transformers.Seq2SeqTrainingArguments)}

    assert {flag.name for flag in SftArguments.all_options().values() if flag.upstream} <= fields


@pytest.mark.parametrize("rule", Resume)
def test_each_flag_says_whether_a_resume_may_change_it(rule):
    assert sorted(SftArguments.flags_with(rule)) == sorted(RESUME_RULES[rule].split())


def test_a_new_recipe_adds_a_group_whose_flags_a_resume_must_repeat():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class PreferenceOptions:
        """Preferences."""

        beta: float = option(0.1, "The strength of the KL penalty.")

    class PreferenceArguments(TrainArguments):
        option_groups = (*TrainArguments.option_groups, PreferenceOptions)

    args = as_arguments(PreferenceArguments, [*REQUIRED, "--beta", "0.5", "--lora_rank", "4"])

    assert (args.beta, args.lora_rank) == (0.5, 4)
    assert "beta" in PreferenceArguments.flags_with(Resume.FIXED)
    with pytest.raises(InputError, match="--lora_rank has no effect"):
        as_arguments(PreferenceArguments, [*REQUIRED, "--sft_type", "full", "--lora_rank", "4"])


@pytest.mark.parametrize("command", COMMANDS)
def test_help_lists_every_flag_under_a_heading(command, cli):
    output = cli(command, "--help").out

    assert all(f"--{name}" in output for name in COMMANDS[command].all_options())
    assert "\nModel:\n  --model TEXT" in output
    assert cli("help", command).out == output


@pytest.mark.parametrize(
    ("words", "code"),
    [
        *[("--help", 0), ("sft --help", 0), ("data {}", 0), ("completion bash", 0)],
        *[("sft --modle x", 2), ("sft --model ./none --dataset {}", 2)],
    ],
)
@pytest.mark.slow
def test_help_reading_and_early_errors_import_no_torch(words, code, dataset):
    script = (
        "import sys; from ftswift_cli.main import main; code = main(sys.argv[1:]); "
        "sys.exit(99 if {'torch', 'transformers'} & set(sys.modules) else code)"
    )
    arguments = [word.format(dataset) for word in words.split()]

    assert subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True).returncode == code


def test_rows_print_as_utf8_under_an_ascii_locale(tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [tiny.chat("你好", "é")])
    environment = os.environ | {"LC_ALL": "C", "PYTHONIOENCODING": "ascii", "PYTHONUTF8": "0"}

    output = subprocess.check_output([sys.executable, "-m", "ftswift_cli", "data", rows], env=environment)

    assert json.loads(output.decode()) == {"messages": tiny.chat("你好", "é")}


@pytest.mark.slow
def test_every_file_is_utf8_under_an_ascii_locale(model_folder, tmp_path):
    tiny.write_rows(tmp_path / "rows.jsonl", [tiny.chat(f"é{n}", "好", system="你好") for n in range(4)])
    commands = [
        f"sft --model {model_folder} --dataset rows.jsonl --dataset_test_ratio 0.5 --output_dir out",
        "eval --ckpt_dir out --max_new_tokens 2",
        "export --ckpt_dir out --to_ollama --output_dir merged",
        "report out",
    ]
    script = "import sys; from ftswift_cli.main import main; sys.exit(any(main(c.split()) for c in sys.argv[1:]))"
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}

    subprocess.run([sys.executable, "-c", script, *commands], cwd=tmp_path, env=environment, check=True)

    for name in ("out/README.md", "out/val_dataset.jsonl", "merged/Modelfile"):
        assert "你好" in (tmp_path / name).read_text(encoding="utf-8")
    assert "好" in (tmp_path / "report.html").read_text(encoding="utf-8")
