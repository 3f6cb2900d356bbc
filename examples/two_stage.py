"""LLaVA's two stages, on drawn shapes: first the projector alone, then LoRA beside it.

python examples/two_stage.py --output_dir output/shapes
"""

import argparse
import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

from ftswift import InferArguments, SftArguments, export_main, infer_main, sft_main

COLOURS = ("red", "green", "blue", "yellow")
SHAPES = ("circle", "square", "triangle")
EDGE = 256


def draw_rows(folder: Path, name: str, count: int) -> Path:
    """Each image is new, so the held-out ones share only their colours and shapes with the others."""
    rng, lines = random.Random(name), []
    (folder / name).mkdir(parents=True, exist_ok=True)
    for number in range(count):
        colour, shape = COLOURS[number % len(COLOURS)], SHAPES[number % len(SHAPES)]
        size = rng.randint(80, 160)
        left, top = rng.randint(0, EDGE - size), rng.randint(0, EDGE - size)
        image = Image.new("RGB", (EDGE, EDGE), "white")
        pen = ImageDraw.Draw(image)
        if shape == "triangle":
            pen.polygon([(left, top + size), (left + size, top + size), (left + size // 2, top)], colour)
        else:
            (pen.ellipse if shape == "circle" else pen.rectangle)((left, top, left + size, top + size), colour)
        image.save(folder / name / f"{number}.png")
        question = "<image>Name the colour and the shape, in two words."
        lines.append(
            json.dumps({"images": [f"{name}/{number}.png"], "query": question, "response": f"{colour} {shape}"})
        )
    (folder / f"{name}.jsonl").write_text("\n".join(lines) + "\n", encoding="utf-8")
    return folder / f"{name}.jsonl"


def exact_matches(rows: Path, **model: object) -> str:
    answers = infer_main(InferArguments(val_dataset=[rows], max_new_tokens=8, **model))
    return f"{sum(row['response'] == row['label'] for row in answers)} of {len(answers)}"


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="hf:HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--output_dir", type=Path, default=Path("output/shapes"))
    parser.add_argument("--rows", type=int, default=48)
    parser.add_argument("--draw_only", action="store_true", help="write the data, and stop")
    args = parser.parse_args(words)
    out = args.output_dir
    train, held_out = draw_rows(out / "data", "train", args.rows), draw_rows(out / "data", "test", args.rows // 2)
    if args.draw_only:
        return

    model = {"model": args.model, "max_pixels": EDGE * EDGE}
    print("Exact match before:", exact_matches(held_out, **model))
    both = {**model, "dataset": [train], "batch_size": 4, "gradient_accumulation_steps": 1}
    sft_main(SftArguments(**both, output_dir=out / "projector", tune_mm_mlp_adapter=True, learning_rate=1e-4))
    first_stage = {"pretrain_mm_mlp_adapter": out / "projector", "mm_projector_lr": 2e-5}
    sft_main(SftArguments(**both, **first_stage, output_dir=out / "lora", learning_rate=5e-4))
    merged = export_main(["--ckpt_dir", str(out / "lora"), "--merge_lora", "--output_dir", str(out / "merged")])
    print("Exact match after:", exact_matches(held_out, model=merged))


if __name__ == "__main__":
    main()
