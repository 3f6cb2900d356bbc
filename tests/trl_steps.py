"""Runs two SGD steps of each case in TRL's own trainers, and saves the losses, logs and gradients.

It is a program of its own, since TRL changes transformers and torch as it is imported and used.
"""

import json
import sys

import datasets
import peft
import torch
import transformers
import trl
from trl.experimental import cpo, orpo

TRAINERS = {
    "dpo": (trl.DPOTrainer, trl.DPOConfig),
    "kto": (trl.KTOTrainer, trl.KTOConfig),
    "cpo": (cpo.CPOTrainer, cpo.CPOConfig),
    "orpo": (orpo.ORPOTrainer, orpo.ORPOConfig),
    "rm": (trl.RewardTrainer, trl.RewardConfig),
}


class AnswerOrpoTrainer(orpo.ORPOTrainer):
    """TRL's cross-entropy also covers the prompt. ms-swift's, like the paper's, covers the answer."""

    def concatenated_forward(self, model, batch):
        *results, _ = super().concatenated_forward(model, batch)
        inputs = {name: batch[f"chosen_{name}"] for name in ("input_ids", "attention_mask", "labels")}
        return *results, model(**inputs).loss


class Recorder(transformers.TrainerCallback):
    def __init__(self):
        self.gradients = []

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.gradients.append({name: it.grad.clone() for name, it in model.named_parameters() if it.requires_grad})


def run(case, folder):
    trainer_class, config_class = TRAINERS[case["trainer"]]
    loader = getattr(
        transformers, "AutoModelFor" + ("SequenceClassification" if case["trainer"] == "rm" else "CausalLM")
    )
    model = loader.from_pretrained(case["model"])
    if case["adapter"]:
        model = peft.PeftModel.from_pretrained(model, case["adapter"], is_trainable=True)
    settings = {"per_device_train_batch_size": len(case["rows"]), "max_steps": 2, "logging_steps": 1, "optim": "sgd"}
    settings |= {"learning_rate": 0.05, "lr_scheduler_type": "constant", "weight_decay": 0}
    settings |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
    trainer = (AnswerOrpoTrainer if case["trainer"] == "orpo" else trainer_class)(
        model=model,
        args=config_class(output_dir=folder, save_strategy="no", **settings | case["settings"]),
        train_dataset=datasets.Dataset.from_list(case["rows"]),
        processing_class=transformers.AutoTokenizer.from_pretrained(case["model"]),
        callbacks=[recorder := Recorder()],
        **({"ref_model": loader.from_pretrained(case["model"])} if case["base_is_reference"] else {}),
    )
    trainer.train()
    return trainer.state.log_history[:2], recorder.gradients


if __name__ == "__main__":
    cases, result = json.loads(sys.stdin.read()), sys.argv[1]
    torch.save({name: run(case, f"{result}.{name}") for name, case in cases.items()}, result)
