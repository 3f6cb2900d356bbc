"""A new training method names its options, data and objective, and gets all the rest of a run."""

import json
from dataclasses import dataclass

import pytest

import tiny
from ftswift import Objective
from ftswift.arguments.option import option
from ftswift.arguments.train import TrainArguments
from ftswift.run.lifecycle import run_recipe
from ftswift.run.recipe import Recipe


@dataclass(frozen=True, kw_only=True)
class ScaleOptions:
    """Scaling."""

    scale: float = option(1.0, "Multiplies the loss.")


class ScaledArguments(TrainArguments):
    option_groups = (*TrainArguments.option_groups, ScaleOptions)


@dataclass
class Scaled(Objective):
    scale: float

    def loss(self, outputs, batch):
        return -self.scale * (outputs.sum(1) * batch["boost"]).sum()


SCALED = Recipe(
    name="scaled", arguments=ScaledArguments, columns=("boost",), build_objective=lambda args: Scaled(args.scale)
)


@pytest.mark.slow
def test_a_recipes_flags_and_columns_reach_its_objective(model_folder, cli, tmp_path):
    rows = [{"messages": tiny.chat(f"Colour of {thing}", colour), "boost": 2} for thing, colour in tiny.COLOURS.items()]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    flags = ["--model", str(model_folder), "--dataset", "rows.jsonl", "--max_steps", "1", "--report_to", "none"]

    result = run_recipe(SCALED, [*flags, "--scale", "1.5", "--output_dir", "scaled"])
    cli("sft", *flags, "--output_dir", "plain")

    plain = tiny.read_lines((tmp_path / "plain/logging.jsonl").read_text())[0]
    assert result["log_history"][0]["loss"] == pytest.approx(3 * plain["loss"], rel=1e-4)
    refusal = cli("sft", "--output_dir", "as-sft", "--resume_from_checkpoint", "scaled/checkpoint-1", code=2).err
    assert "trained by ftswift scaled, not sft" in refusal
