"""Retrains a classifier each week, and releases it under a new tag only if it is no worse than the last release.

python examples/weekly.py hf:me/intents week-01 week1.jsonl test.jsonl
python examples/weekly.py hf:me/intents week-02 week2.jsonl test.jsonl --last week-01
"""

import argparse
import sys

from ftswift import EvalArguments, SftArguments, eval_main, hub_push, sft_main

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
for name in ("repo", "tag", "train_file", "test_file"):
    parser.add_argument(name)
parser.add_argument("--last", help="the tag of the last release")
parser.add_argument("--model", help="the base; after the first week, only a local folder must be named again")
parser.add_argument("--config", help="a YAML file of more flags for training")
args = parser.parse_args()

last = args.last and f"{args.repo}@{args.last}"
base = {"model": args.model if last else None}
start = {"adapters": last, **base} if last else {"model": args.model or "hf:HuggingFaceTB/SmolLM2-135M-Instruct"}
run = sft_main(SftArguments(config=args.config, dataset=args.train_file, output_dir=f"runs/{args.tag}", **start))

scoring = {"val_dataset": args.test_file, "eval_metrics": "classification", "max_new_tokens": 24, **base}
result = eval_main(EvalArguments(ckpt_dir=run["output_dir"], baseline=last or "base", fail_if_worse=True, **scoring))
change = result["comparison"]["metrics"]["accuracy"]
print(f"Accuracy {result['accuracy']:.3f}: {change['difference']:+.3f} ({change['low']:+.3f} to {change['high']:+.3f})")
if result["failures"]:
    print(f"Not released. The rows that broke are in {result['results_dir']}/broken.jsonl")
    sys.exit(3)

(pushed,) = hub_push(run["output_dir"], args.repo, hub_tag=args.tag)
print(f"Released {pushed['repo']}@{pushed['tag']} at {pushed['url']}")
