"""A loss of your own on the tuned path: DPO (Rafailov et al., 2023) over pairs of answers.

    python examples/custom_objective.py [--model MODEL] [--output_dir DIR] [--max_steps N]

It teaches the model to prefer a number in words to the same number in digits. Each pair's prompt is computed once.
"""

import argparse
import logging
from typing import Any

import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch import Tensor

from ftswift import Objective, Policy, StepBatch, SwiftOptions, Trainer

NUMBERS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]


class Dpo(Objective):
    """loss = -log sigmoid(beta (chosen - rejected)), where each is an answer's log-probability less the reference's."""

    def __init__(self, beta: float = 0.1) -> None:
        self.beta = beta

    def prepare(self, batch: StepBatch, policy: Policy) -> StepBatch:
        return batch.with_extras(reference_logps=policy.logprobs(batch, reference=True).sum(1))

    def denominator(self, batch: StepBatch) -> int:
        return batch.num_groups

    def loss(self, outputs: Tensor, batch: StepBatch) -> tuple[Tensor, dict[str, Tensor]]:
        chosen, rejected = (outputs.sum(1) - batch["reference_logps"]).view(-1, 2).unbind(1)
        margins = self.beta * (chosen - rejected)
        return -torch.nn.functional.logsigmoid(margins).sum(), {"margin": margins, "pair_accuracy": margins > 0}


def encode(tokenizer: Any, question: str, answer: str) -> dict[str, list[int]]:
    turns = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)
    completion = tokenizer(answer + tokenizer.eos_token, add_special_tokens=False)["input_ids"]
    return {"input_ids": prompt + completion, "labels": [-100] * len(prompt) + completion}


def main(words: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--output_dir", default="output/custom-objective")
    parser.add_argument("--max_steps", type=int, default=10)
    flags = parser.parse_args(words)

    tokenizer = transformers.AutoTokenizer.from_pretrained(flags.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(flags.model, dtype=torch.float32)
    # A pair is one item of the data set, so that no batch or rank splits it.
    pairs = [
        [encode(tokenizer, f"What is {a} plus {b}?", f"It is {answer}.") for answer in (NUMBERS[a + b], a + b)]
        for a in range(6)
        for b in range(6)
    ]
    pad = transformers.DataCollatorForSeq2Seq(tokenizer)

    def collate(items: list[list[dict[str, list[int]]]]) -> dict[str, Tensor]:
        rows = [row for pair in items for row in pair]
        return {**pad(rows), "group_ids": torch.arange(len(rows)) // 2}

    trainer = Trainer(
        get_peft_model(model, LoraConfig(target_modules="all-linear")),
        transformers.TrainingArguments(
            flags.output_dir, max_steps=flags.max_steps, learning_rate=5e-4, logging_steps=1
        ),
        data_collator=collate,
        train_dataset=[pair for index, pair in enumerate(pairs) if index % 5],
        eval_dataset=pairs[::5],
        processing_class=tokenizer,
        swift_options=SwiftOptions(objective=Dpo()),
    )
    trainer.train()
    return trainer.evaluate()


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("ftswift").setLevel(logging.INFO)
    print(main())
