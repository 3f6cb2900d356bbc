"""Run ms-swift's and LLaMA-Factory's own examples with ftswift, and compare what trains with what would there.

Each example gets a tiny model and rows, and runs on one CPU process with the peer's defaults. With --envs, the
peer itself then says what its rate, epochs, rows in a step and trainable parameters would be.
"""

import argparse
import importlib
import io
import json
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import traceback
from collections import Counter
from contextlib import chdir
from pathlib import Path
from typing import Any

from make_envs import interpreter
from peer_example_files import FACTORY, SWIFT, Example, factory_examples, swift_examples
from settings import PEERS

TESTS = Path(__file__).resolve().parents[1] / "tests"
WORKER = Path(__file__).with_name("peer_example_worker.py")
OFFLINE = {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": "", "USE_HF": "1"}
TIME_LIMIT = 600


def run_example(example: Example, models: Path, checkout: Path, with_deepspeed: bool) -> dict[str, Any]:
    """Runs an example in the current folder, against hubs on loopback. It changes this process for good."""
    import loopback
    from ftswift_cli.main import main as ftswift
    from peer_example_stand_ins import StandIns

    with loopback.serving(loopback.HuggingFace) as hf, loopback.serving(loopback.ModelScope) as ms:
        os.environ.update(HF_ENDPOINT=hf.url, MODELSCOPE_ENDPOINT=ms.url, MODELSCOPE_HOME=str(Path("ms").absolute()))
        if not with_deepspeed:
            example.flags.pop("deepspeed", None)
            example.flags.get("dist_config", {}).pop("config_file", None)
        stand_ins = StandIns(example, models, checkout)
        words = stand_ins.swift_words(ms.token) if example.peer == SWIFT else stand_ins.factory_words()
        defaults = ["--defaults", SWIFT] * (example.command in ("sft", "pt"))
        sys.stdin = io.StringIO("What colour is the sky?\n")  # for a chat
        for command in (*stand_ins.earlier_commands, [example.command, *words, *defaults]):
            if ftswift(command):
                return {"error": re.findall(r"(?m)^error: (.*)", Path("log").read_text())[-1]}
    if example.command not in ("sft", "pt", "train"):
        return {}
    words = [str(Path(words[0]).absolute())] if example.peer == FACTORY else words
    return {"words": words, "settings": _trained_settings()}


def _trained_settings() -> dict[str, float]:
    """Reads what the Trainer was really given, from the run's checkpoint and log."""
    import torch

    from peer_example_worker import settings

    saved = max(Path().glob("**/checkpoint-*/training_args.bin"), key=lambda path: path.stat().st_mtime)
    trainable = re.findall(r"Trainable: ([\d,]+)", Path("log").read_text())[-1]
    return settings(torch.load(saved, weights_only=False), int(trainable.replace(",", "")))


def _child(*arguments: Any) -> None:
    with Path("log").open("a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    try:
        result = run_example(*arguments)
    except Exception as error:  # noqa: BLE001 - a crash is a result too
        traceback.print_exc()
        result = {"error": f"crashed: {type(error).__name__}: {error}"}
    Path("result.json").write_text(json.dumps(result))


def run_forked(folder: Path, *arguments: Any) -> dict[str, Any]:
    """Runs an example in a fork of this process, which has imported everything and run nothing."""
    folder.mkdir()
    sys.stdout.flush()
    with chdir(folder):
        process = multiprocessing.get_context("fork").Process(target=_child, args=arguments)
        process.start()
    process.join(TIME_LIMIT)
    process.kill()
    result = folder / "result.json"
    return json.loads(result.read_text()) if result.exists() else {"error": "crashed, or ran out of time"}


def compare_with_peer(peer: str, envs: Path, results: dict[str, dict[str, Any]], work: Path) -> None:
    """Adds to each training that ran how its settings differ from the peer's."""
    jobs = {name: (result["command"], result["words"]) for name, result in results.items() if "settings" in result}
    (file := work / f"{peer}.json").write_text(json.dumps(jobs))
    with (work / f"{peer}.log").open("w") as log:
        command = [interpreter(envs, PEERS[peer]), WORKER, peer, file]
        subprocess.run(command, check=True, cwd=work, stdout=log, stderr=log, env=os.environ | OFFLINE)
    for name, theirs in json.loads(file.read_text()).items():
        ours = results[name]["settings"]
        results[name]["differences"] = (
            [f"not compared, since {peer} says {theirs[:200]}"]
            if isinstance(theirs, str)
            else [f"{key}: {ours[key]}, and {theirs[key]} there" for key in ours if ours[key] != theirs[key]]
        )


def report(peer: str, examples: list[Example], results: dict[str, dict[str, Any]]) -> None:
    """Prints each example that fails or differs, and the counts."""
    for name, result in results.items():
        for problem in [result["error"]] if "error" in result else result.get("differences", ()):
            print(f"{'fails' if 'error' in result else 'differs'}\t{name}\t{problem}")
    aside = Counter(filter(None, (example.left_aside_for for example in examples)))
    ran = sum("error" not in result for result in results.values())
    compared = [result["differences"] for result in results.values() if "differences" in result]
    print(f"{peer}: {len(examples)} examples; left aside: {', '.join(f'{n} for {what}' for what, n in aside.items())}")
    print(f"{peer}: {ran} of {len(results)} run ({ran / max(len(results), 1):.0%})")
    print(f"{peer}: {compared.count([])} of the {len(compared)} trainings that were compared have its settings")


def main() -> None:
    """Runs the examples of the checkouts that are given."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ms_swift", type=Path, help="a checkout of modelscope/ms-swift")
    parser.add_argument("--llama_factory", type=Path, help="a checkout of hiyouga/LLaMA-Factory")
    parser.add_argument("--envs", type=Path, help="the peers' environments, from make_envs.py")
    parser.add_argument("--only", default="", help="a regular expression for the examples' paths and flags")
    parser.add_argument("--with_deepspeed", action="store_true", help="keep --deepspeed, which starts a process anew")
    parser.add_argument("--work", type=Path, help="a new folder in which to keep each example's files and log")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        work = (args.work or Path(temporary)).resolve()
        os.environ.update(FTSWIFT_CACHE=str(work / "cache"), CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
        os.environ["LOCAL_KERNELS"] = "kernels-community/quantization-bitsandbytes=/nowhere"  # or it is downloaded
        sys.path.insert(0, str(TESTS))
        for module in ("ftswift.run.training", "ftswift.export.writer", "torch.utils.tensorboard", "loopback"):
            importlib.import_module(module)
        importlib.import_module("peer_example_stand_ins").write_models(work / "models")
        peers = ((SWIFT, args.ms_swift, swift_examples), (FACTORY, args.llama_factory, factory_examples))
        for peer, checkout, find in (each for each in peers if each[1]):
            examples, results = [it for it in find(checkout) if re.search(args.only, it.text)], {}
            for example in (each for each in examples if not each.left_aside_for):
                folder = work / re.sub(r"\W", "_", f"{peer} {example.name}")
                result = run_forked(folder, example, work / "models", checkout.resolve(), args.with_deepspeed)
                results[example.name] = result | {"command": example.command}
            if args.envs:
                compare_with_peer(peer, args.envs.absolute(), results, work)
            report(peer, examples, results)


if __name__ == "__main__":
    main()
