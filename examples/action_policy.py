"""A robot policy: from a picture of a gripper and its goal to the next move.

    python examples/action_policy.py [--model MODEL] [--output_dir DIR] [more flags of ftswift sft]

It draws its own episodes. Each validation scores the predicted actions, and plots two held-out episodes.
"""

import argparse
import json
import logging
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

from ftswift import sft_main

SIDE, STEPS_IN_EPISODE, LONGEST_MOVE = 128, 5, 0.2


def draw(gripper: list[float], goal: list[float], path: Path) -> None:
    picture = Image.new("RGB", (SIDE, SIDE), "white")
    for (x, y), colour, radius in ((goal, "green", 12), (gripper, "red", 8)):
        x, y = x * SIDE, y * SIDE
        ImageDraw.Draw(picture).ellipse((x - radius, y - radius, x + radius, y + radius), fill=colour)
    picture.save(path)


def episode(name: str, folder: Path) -> Iterator[dict[str, Any]]:
    """An action is a move in x and y, and whether to close the gripper."""
    rng = random.Random(name)
    gripper, goal = ([rng.randrange(1, 10) / 10 for _ in "xy"] for _ in range(2))
    for step in range(STEPS_IN_EPISODE):
        draw(gripper, goal, folder / (frame := f"{name}-{step}.png"))
        move = [
            round(max(min(to - at, LONGEST_MOVE), -LONGEST_MOVE), 1) + 0 for at, to in zip(gripper, goal, strict=True)
        ]
        gripper = [at + by for at, by in zip(gripper, move, strict=True)]
        messages = [
            {"role": "user", "content": "<image>Move the red gripper to the green goal."},
            {"role": "assistant", "content": f"{move[0]:.1f} {move[1]:.1f} {int(not any(move))}[ea]"},
        ]
        yield {"messages": messages, "images": [frame], "episode": name, "step": step}


def write_episodes(path: Path, count: int) -> str:
    rows = (row for number in range(count) for row in episode(f"{path.stem}{number}", path.parent))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--model", default="hf:HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--output_dir", type=Path, default=Path("output/action_policy"))
    parser.add_argument("--episodes", type=int, default=40, help="to train on; default: 40")
    args, more_flags = parser.parse_known_args(words)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("ftswift").setLevel(logging.INFO)
    (data := args.output_dir / "data").mkdir(parents=True, exist_ok=True)
    run = sft_main(
        [
            *("--model", args.model, "--output_dir", str(args.output_dir / "run"), "--max_pixels", str(SIDE**2 * 4)),
            *("--dataset", write_episodes(data / "train.jsonl", args.episodes)),
            *("--val_dataset", write_episodes(data / "validation.jsonl", 2)),
            *("--eval_trajectories", write_episodes(data / "plotted.jsonl", 2)),
            *("--learning_rate", "1e-3", "--batch_size", "4", "--predict_with_generate", "--max_new_tokens", "20"),
            *("--eval_metrics", "action", "--action_dim", "3", "--metric_for_best_model", "action_mae", *more_flags),
        ]
    )
    print(f"Mean absolute error {run['best_metric']:.3f}. The plots are under {run['output_dir']}/eval_results.")


if __name__ == "__main__":
    main()
