"""`ftswift demo`: teach a small model to turn smart-home requests into commands."""

from dataclasses import dataclass
from importlib import resources

from ftswift.arguments.base import Arguments
from ftswift.arguments.commands import InferArguments, SftArguments
from ftswift.arguments.option import option
from ftswift.evaluation.infer import infer_main
from ftswift.recipes.sft import sft_main
from ftswift_cli.console import echo

SETTINGS = {"batch_size": 8, "num_train_epochs": 3, "learning_rate": 1e-3}
SHOWN_ANSWER_TOKENS = 24


@dataclass(frozen=True, kw_only=True)
class DemoOptions:
    """Demo."""

    model: str = option("hf:HuggingFaceTB/SmolLM2-135M-Instruct", "The chat model to train.")
    output_dir: str | None = option(None, "The run's folder; output/<model>/v<N>-<time> if unset.")


class DemoArguments(Arguments):
    """The arguments of `ftswift demo`."""

    option_groups = (DemoOptions,)


ARGUMENTS = DemoArguments


def run(args: DemoArguments) -> None:
    """Trains on the bundled rows, and prints the answers to new requests before and after."""
    with resources.as_file(resources.files("ftswift_cli")) as package:
        data = package / "demo_data"
        training = SftArguments(model=args.model, dataset=data / "train.jsonl", output_dir=args.output_dir, **SETTINGS)
        run_folder = sft_main(training)["output_dir"]
        questions = {"val_dataset": data / "test.jsonl", "max_new_tokens": SHOWN_ANSWER_TOKENS}
        before = infer_main(InferArguments(model=args.model, **questions))
        after = infer_main(InferArguments(ckpt_dir=run_folder, **questions))
    echo("Requests that were not in the training data:")
    for old, new in zip(before, after, strict=True):
        echo(f"\n{old['messages'][-1]['content']}")
        echo(f"  before: {' '.join(old['response'].split())[:90]}")
        echo(f"  after:  {' '.join(new['response'].split())}")
    right = [sum(row["response"] == row["label"] for row in rows) for rows in (before, after)]
    echo(f"\nExactly right: {right[0]} of {len(before)} before, {right[1]} of {len(after)} after.")
    echo(f"The run is in {run_folder}; chat with it through ftswift infer --ckpt_dir.")
