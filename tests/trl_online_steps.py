"""Runs two SGD steps of each case in TRL's GRPO or GKD trainer, on given completions, as `trl_steps.py` does."""

import json
import sys
from functools import partial

import datasets
import peft
import torch
import transformers
import trl
from trl.experimental import gkd

from trl_steps import Recorder


def grpo_trainer(case, settings):
    by_step = iter(case["steps"])

    def given_rollouts(prompts, trainer):
        nonlocal step
        step = next(by_step)
        return {name: [row[name] for row in step] for name in ("prompt_ids", "completion_ids")} | {"logprobs": None}

    def given_rewards(completions, **_):
        return [row["reward"] for row in step]

    step, prompts = None, [{"prompt": [{"role": "user", "content": "?"}]}] * 100
    return partial(
        trl.GRPOTrainer,
        args=trl.GRPOConfig(**settings, use_bias_correction_kl=False),
        train_dataset=datasets.Dataset.from_list(prompts),
        reward_funcs=given_rewards,
        rollout_func=given_rollouts,
    )


def gkd_trainer(case, settings):
    by_step = iter(case["steps"])

    class GivenSamples(gkd.GKDTrainer):
        # TRL samples at the temperature, and leaves it out of the loss. ms-swift passes it on.
        generalized_jsd_loss = partial(gkd.GKDTrainer.generalized_jsd_loss, temperature=settings["temperature"])

        def _maybe_generate(self, inputs):
            step = next(by_step)
            rows = {
                "input_ids": ([row["prompt_ids"] + row["completion_ids"] for row in step], 0),
                "attention_mask": ([[1] * len(row["prompt_ids"] + row["completion_ids"]) for row in step], 0),
                "labels": ([[-100] * len(row["prompt_ids"]) + row["completion_ids"] for row in step], -100),
            }
            pad = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
            return {name: pad(list(map(torch.tensor, it)), padding_value=value) for name, (it, value) in rows.items()}

    chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "!"}]
    return partial(
        GivenSamples,
        args=gkd.GKDConfig(**settings),
        train_dataset=datasets.Dataset.from_list([{"messages": chat}] * 100),
        teacher_model=transformers.AutoModelForCausalLM.from_pretrained(case["teacher"]),
    )


def run(case, folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(case["model"])
    if case["adapter"]:
        model = peft.PeftModel.from_pretrained(model, case["adapter"], is_trainable=True)
    settings = {"per_device_train_batch_size": len(case["steps"][0]), "max_steps": 2, "logging_steps": 1}
    settings |= {"optim": "sgd", "learning_rate": 0.02, "lr_scheduler_type": "constant", "weight_decay": 0}
    settings |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
    settings |= {"output_dir": folder, "save_strategy": "no", "disable_dropout": True, **case["settings"]}
    build = (gkd_trainer if "teacher" in case else grpo_trainer)(case, settings)
    tokenizer = transformers.AutoTokenizer.from_pretrained(case["model"])
    trainer = build(model=model, processing_class=tokenizer, callbacks=[recorder := Recorder()])
    trainer.train()
    return trainer.state.log_history[:2], recorder.gradients


if __name__ == "__main__":
    cases, result = json.loads(sys.stdin.read()), sys.argv[1]
    torch.save({name: run(case, f"{result}.{name}") for name, case in cases.items()}, result)
