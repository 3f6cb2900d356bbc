"""Command lines that were written for ms-swift work, or say why not."""

from fnmatch import fnmatchcase

import pytest

import write_docs
from ftswift import ExportArguments, InferArguments, InputError, SftArguments
from ftswift.arguments.command_line import as_arguments

ARGUMENTS = {"sft": SftArguments, "export": ExportArguments, "infer": InferArguments}


@pytest.mark.parametrize("version", ["2.6.1", "4.6.0"])
@pytest.mark.parametrize("command", ["sft", "export"])
def test_each_flag_is_taken_or_explained_by_name(command, version):
    arguments, theirs = ARGUMENTS[command], write_docs.ms_swift_flags()[command][version]

    assert len(theirs) > 100
    for name in set(theirs) - set(arguments.all_options()):
        with pytest.raises(InputError, match=f"^--{name} is not offered: "):
            as_arguments(arguments, [f"--{name}", "1"])


@pytest.mark.parametrize("arguments", ARGUMENTS.values())
def test_no_flag_is_both_offered_and_declined_and_advice_names_real_flags(arguments):
    patterns = " ".join(arguments.unsupported_flags.values()).split()
    advised = {
        word.rstrip(",;")[2:] for reason in arguments.unsupported_flags for word in reason.split() if word[:2] == "--"
    }

    assert [name for name in arguments.all_options() if any(fnmatchcase(name, each) for each in patterns)] == []
    assert len(patterns) == len(set(patterns))
    assert advised <= {"config", *(name for each in ARGUMENTS.values() for name in each.all_options())}


def test_older_names_set_our_options():
    flags = (
        "--model_id_or_path m --dataset a --custom_train_dataset_path b --custom_val_dataset_path v "
        "--preprocess_num_proc 3 --check_model_is_latest false --safe_serialization false --only_save_model true "
        "--deepspeed_config_path default-zero2 --template_type AUTO --dtype AUTO"
    )

    args = as_arguments(SftArguments, flags.split())

    assert (args.dataset, args.val_dataset, args.dataset_num_proc) == (("a", "b"), ("v",), 3)
    assert (args.check_model, args.save_safetensors, args.save_only_model) == (False, False, True)
    assert args.deepspeed == "default-zero2"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("rlhf --rlhf_type dpo", "The command rlhf is not offered: there is no preference"),
        ("merge-lora --ckpt_dir out", "use ftswift export --merge_lora true"),
        ("export --ckpt_dir out --quant-method gptq", "--quant-method is not offered: there is no GPTQ"),
        ("infer --adapters out --infer_backend vllm", "--infer_backend is not offered"),
    ],
)
def test_what_is_not_offered_gets_one_line(words, message, cli):
    (line,) = cli(*words.split(), code=2).err.splitlines()

    assert message in line


def test_export_says_that_quant_bits_does_not_quantize_the_result(sft, cli):
    sft()

    output = cli("export", "--ckpt_dir", "out", "--merge_lora", "--quant_bits", 8, "--verify", "false").err

    assert "The merged weights are not quantized" in output
