"""Extra losses in the log, added heads, and another end token in the saved files."""

import json
import os
from pathlib import Path

import pytest
import torch
import transformers

import ranks
import runs
import tiny
from ftswift import InputError

pytestmark = pytest.mark.slow

# Two rows make a step, and two steps a log.
DICE = [1.0, 3.0, 0.0, 8.0, None, 0.0, 0.0, None, 5.0, None, None, None]


class WithDice(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def forward(self, labels):
        dice = DICE[int(labels)]
        extra = {"loss_dice": None if dice is None else torch.tensor(dice), "loss_map": torch.ones(3)}
        return {"loss": self.weight.square().sum(), **extra}


class Recording(runs.MyTrainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        self.record(row=inputs["labels"], nothing=None)
        return super().compute_loss(model, inputs, *args, **kwargs)


def dice_trainer(folder, processes=1):
    settings = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2 // processes, "logging_steps": 2}
    settings |= {"save_strategy": "steps", "save_steps": 5, "per_device_eval_batch_size": 1}
    rows = [{"labels": number} for number in range(len(DICE))]
    return Recording(WithDice(), tiny.training_arguments(folder, **settings), None, rows, rows)


def dice_run(folder, processes, resume=None):
    trainer = dice_trainer(folder, processes)
    trainer.train(resume)
    trainer.evaluate()


def dice_runs(out):
    processes = int(os.environ.get("WORLD_SIZE", 1))
    dice_run(out / "whole", processes)
    dice_run(out / "resumed", processes, str(out / "whole/checkpoint-5"))


@pytest.mark.parametrize("processes", [1, 2])
def test_extra_losses_are_means_over_the_batches_that_had_them(tmp_path, processes):
    dice_runs(tmp_path) if processes == 1 else ranks.run(tmp_path / "job", dice_runs, tmp_path)

    for run in ("whole", "resumed"):
        *steps, _, validation = tiny.read_lines((tmp_path / run / "logging.jsonl").read_text())
        logged = {entry["global_step"]: (entry["loss_dice"], entry["row"]) for entry in steps}
        assert logged == {1: (2, 0.5), 2: (8, 2.5), 4: (8, 5.5), 6: (5, 9.5)}
        assert (validation["eval_loss_dice"], validation["eval_row"]) == (17 / 4, 5.5)
        assert not {"loss_map", "nothing"} & steps[0].keys()


def test_record_refuses_what_it_cannot_log(tmp_path):
    trainer = dice_trainer(tmp_path)
    for values, message in [({"loss": 1}, "has a loss already"), ({"many": torch.ones(2)}, "takes one number")]:
        with pytest.raises(InputError, match=message):
            trainer.record(**values)


class WithHead(transformers.LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.value_head = torch.nn.Linear(config.hidden_size, 1)
        self.post_init()

    def forward(self, input_ids, attention_mask, labels, **_):
        output = super().forward(input_ids, attention_mask, labels=labels, output_hidden_states=True)
        value_loss = self.value_head(output.hidden_states[-1]).square().mean()
        return {"loss": output.loss + value_loss, "value_loss": value_loss}


@pytest.mark.parametrize("lora", [{"modules_to_save": ["value_head"]}, {}, {"lora_bias": True}], ids=str)
def test_an_added_head_trains_at_its_rate_resumes_and_is_exported(cli, tmp_path, lora):
    base = tiny.save(tmp_path / "base", "llama", attention_bias=True)

    def trained(name, resume=None):
        torch.manual_seed(0)
        model = tiny.with_lora(WithHead.from_pretrained(base), target_modules=["q_proj"], **lora)
        if "modules_to_save" not in lora:
            model.value_head.requires_grad_(True)
        options = {"learning_rate_new_params": 0.05}
        return runs.trained(tmp_path / name, model, options=options, resume=resume, max_steps=6)

    whole = trained("whole")
    runs.assert_identical(trained("resumed", str(tmp_path / "whole/checkpoint-3")), whole)
    assert {group["initial_lr"] for group in whole.optimizer.param_groups if "new" in group["name"]} == {0.05}
    assert all(entry["value_loss"] > 0 for entry in whole.state.log_history if "loss" in entry)

    assert "keeps value_head" in cli("export", "--ckpt_dir", "whole", "--merge_lora", "--output_dir", "merged").err
    batch = tiny.padded(tiny.token_rows(3))
    torch.testing.assert_close(WithHead.from_pretrained("merged")(**batch), whole.model.eval()(**batch))


class WithRareLoss(transformers.LlamaForCausalLM):
    """Only rows with token 7 have it, and the self-check's have none."""

    def forward(self, input_ids, labels=None, **inputs):
        output = super().forward(input_ids, labels=labels, **inputs)
        output.pointer_loss = torch.tensor(2.0) if (input_ids == 7).any() else None
        return output


def test_a_loss_that_few_batches_have_keeps_a_model_off_the_tuned_path(tmp_path, caplog):
    rows = [row | {"input_ids": [7, *row["input_ids"][1:]]} for row in tiny.token_rows(4)]
    trainer = runs.trained(tmp_path, WithRareLoss(tiny.model("llama").config), rows=rows, max_steps=1)

    assert trainer.state.log_history[0]["pointer_loss"] == 2 and "a loss of its own" in caplog.text


def end_tokens(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    stops = [json.loads(Path(folder, f"{n}config.json").read_text())["eos_token_id"] for n in ("", "generation_")]
    return tokenizer.eos_token, tokenizer.eos_token_id, *stops


def test_the_saved_end_token_differs_from_the_live_one_even_after_a_failed_save(tmp_path):
    model, tokenizer = tiny.model("llama"), tiny.tokenizer()
    arguments, options = tiny.training_arguments(tmp_path), runs.SwiftOptions(save_eos_token="<|end|>")
    trainer = runs.MyTrainer(model, arguments, processing_class=tokenizer, swift_options=options)
    trainer.save_model(str(tmp_path / "saved"))
    (tmp_path / "blocked/tokenizer_config.json").mkdir(parents=True)
    with pytest.raises(OSError):
        trainer.save_model(str(tmp_path / "blocked"))

    assert end_tokens(tmp_path / "saved") == ("<|end|>", 11, 11, 11)
    assert tokenizer.eos_token_id == model.config.eos_token_id == model.generation_config.eos_token_id == 2


def test_a_merge_keeps_the_saved_end_token_and_the_template_its_own(sft, cli):
    sft("--max_steps", 1, "--save_eos_token", "<|end|>", "--template_type", "default")
    cli("export", "--ckpt_dir", "out", "--merge_lora", "--output_dir", "merged")

    assert end_tokens("merged") == ("<|end|>", 11, 11, 11)
    written = transformers.AutoTokenizer.from_pretrained("merged").apply_chat_template(
        tiny.chat("a", "b"), tokenize=False
    )
    assert written.endswith("b<|im_end|>")
