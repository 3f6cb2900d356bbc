"""A new training method names its options, data and objective, and gets all the rest of a run."""

import json
from dataclasses import dataclass

import pytest
import torch
import transformers
from torch.nn.functional import logsigmoid

import ranks
import runs
import tiny
from engine_runs import assert_same_logs, assert_same_weights
from ftswift import InputError, Objective
from ftswift.arguments.option import option
from ftswift.arguments.train import TrainArguments
from ftswift.run.lifecycle import run_recipe
from ftswift.run.recipe import Recipe


@dataclass(frozen=True, kw_only=True)
class RankingOptions:
    """Ranking."""

    beta: float = option(0.1, "The margin's scale.")


class RankingArguments(TrainArguments):
    option_groups = (*TrainArguments.option_groups, RankingOptions)


class Ranking(Objective):
    def __init__(self, beta):
        self.beta = beta

    def denominator(self, batch):
        return batch.num_groups

    def loss(self, outputs, batch):
        margins = (outputs.sum(1) * batch["sign"]).view(-1, 2).sum(1)
        return -logsigmoid(self.beta * margins).sum()


def by_pair(examples):
    pairs = {}
    for index, example in enumerate(examples):
        pairs.setdefault(example["columns"]["pair"], []).append(index)
    return list(pairs.values())


RANKING = Recipe(
    name="rank",
    arguments=RankingArguments,
    columns=("pair", "sign"),
    build_objective=lambda args: Ranking(args.beta),
    find_groups=by_pair,
)
ANSWERS = [(f"Colour of {thing}", colour, "no idea at all") for thing, colour in list(tiny.COLOURS.items())[:5]]


@pytest.fixture
def flags(model_folder, tmp_path):
    """Five pairs, whose rows lie apart: a step of four pairs, then one that leaves a second rank idle."""
    rows = [
        {"messages": tiny.chat(texts[0], texts[place]), "pair": number, "sign": sign}
        for place, sign in ((1, 1), (2, -1))
        for number, texts in enumerate(ANSWERS)
    ]
    (file := tmp_path / "pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    words = [
        *("--model", model_folder, "--dataset", file, "--val_dataset", file, "--allow_val_overlap", "--beta", 0.3),
        *("--batch_size", 4, "--max_steps", 4, "--save_steps", 2, "--logging_steps", 1, "--learning_rate", 0.01),
        *("--train_sampler_random", "false", "--lora_dropout", 0, "--save_total_limit", 0, "--report_to", "none"),
    ]
    return [str(word) for word in words]


def rank(flags, folder, *more):
    return run_recipe(RANKING, [*flags, "--output_dir", str(folder), *map(str, more)])


def plain_first_loss(model_folder):
    model, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(model_folder), tiny.tokenizer()

    def logp(question, answer):
        prompt = tokenizer.apply_chat_template(tiny.chat(question), add_generation_prompt=True, return_dict=False)
        ids = tokenizer(answer + "<|im_end|>", add_special_tokens=False)["input_ids"]
        return -len(ids) * model(torch.tensor([prompt + ids]), labels=torch.tensor([[-100] * len(prompt) + ids])).loss

    margins = torch.stack([logp(question, good) - logp(question, bad) for question, good, bad in ANSWERS[:4]])
    return -logsigmoid(0.3 * margins).mean().item()


@pytest.mark.slow
def test_a_recipe_trains_plans_resumes_and_reports(flags, model_folder, cli, tmp_path):
    plan = rank(flags, tmp_path / "planned", "--dry_run")["plan"]
    result = rank(flags, tmp_path / "whole")
    resuming = ["--resume_from_checkpoint", str(tmp_path / "whole/checkpoint-2")]
    rank([], tmp_path / "resumed", *resuming)

    assert "4 of 4 rows" in plan and not (tmp_path / "planned").exists()
    assert result["log_history"][0]["loss"] == pytest.approx(plain_first_loss(model_folder), rel=1e-4)
    assert result["best_metric"] < result["log_history"][0]["loss"]
    assert_same_weights(tmp_path / "resumed/checkpoint-4", tmp_path / "whole/checkpoint-4")
    assert (tmp_path / "whole/README.md").is_file()
    cli("report", "whole", "--output", "report.html")
    assert "beta" in (tmp_path / "report.html").read_text()

    with pytest.raises(InputError, match=r"--beta is 0\.5, but the run to resume had it 0\.3"):
        rank([], tmp_path / "changed", *resuming, "--beta", 0.5)
    assert "trained by ftswift rank, not sft" in cli("sft", "--output_dir", "as-sft", *resuming, code=2).err
    with pytest.raises(InputError, match="--streaming cannot keep the groups"):
        rank(flags, tmp_path / "streamed", "--streaming")


@pytest.mark.slow
def test_a_recipe_runs_on_two_ranks_and_pushes(flags, hubs, tmp_path):
    rank(flags, tmp_path / "one")

    pushing = ["--push_to_hub", "--hub_model_id", "hf:me/ranked"]
    ranks.run(tmp_path / "job", rank, flags, tmp_path / "two", "--batch_size", 2, "--fsdp", *pushing)

    assert_same_logs(tmp_path / "two", tmp_path / "one")
    saved = (tmp_path / "two/checkpoint-4/adapter_model.safetensors").read_bytes()
    assert runs.steps(tmp_path / "two") == [2, 4]
    assert hubs.hf.repo("me/ranked").files()["adapter_model.safetensors"] == saved
