"""Each method's loss and gradients equal TRL's, however a step is cut and whichever engine runs it."""

import numpy as np
import pytest
import torch
import transformers

import preference_runs
import ranks
import tiny
from engine_runs import assert_same_weights
from preference_runs import flags, logged, pair_rows, rated_rows, run_in_trl, train

pytestmark = pytest.mark.slow

ROWS = 6
OTHER_LOSSES = ("hinge", "ipo", "nca_pair", "bco_pair", "sppo_hard", "apo_zero", "apo_down", "discopop")
# Our method and flags, then TRL's trainer and settings. "base" makes the bare base the reference of both.
CASES = {
    "dpo": ("dpo", "", "dpo", {}),
    "dpo-full": ("dpo", "--sft_type full", "dpo", {}),
    "dpo-base": ("dpo", "base --beta 0.2", "dpo", {"beta": 0.2}),
    **{name: ("dpo", f"base --loss_type {name}", "dpo", {"loss_type": name}) for name in OTHER_LOSSES},
    **{
        name: (
            "dpo",
            f"base --loss_type {name} --label_smoothing 0.1",
            "dpo",
            {"loss_type": name, "label_smoothing": 0.1},
        )
        for name in ("robust", "exo_pair")
    },
    "rpo": ("dpo", "base --rpo_alpha 0.3", "dpo", {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.3]}),
    "mpo": (
        *("dpo", "base --loss_type sigmoid bco_pair sft --loss_weights 0.8 0.2 1", "dpo"),
        {"loss_type": ["sigmoid", "bco_pair", "sft"], "loss_weights": [0.8, 0.2, 1]},
    ),
    "ld": ("dpo", "base --ld_alpha 0.4", "dpo", {"ld_alpha": 0.4}),
    "kto": ("kto", "base --undesirable_weight 1.5", "kto", {"undesirable_weight": 1.5}),
    "kto-apo": ("kto", "base --loss_type apo_zero_unpaired", "kto", {"loss_type": "apo_zero_unpaired"}),
    "orpo": ("orpo", "", "orpo", {}),
    "cpo": ("cpo", "--label_smoothing 0.1", "cpo", {"label_smoothing": 0.1}),
    **{f"cpo-{name}": ("cpo", f"--loss_type {name}", "cpo", {"loss_type": name}) for name in ("hinge", "ipo")},
    "simpo": ("simpo", "", "cpo", {"loss_type": "simpo", "beta": 2.0, "simpo_gamma": 1.0}),
    "rm": ("rm", "--sft_type full --center_rewards_coefficient 0.2", "rm", {"center_rewards_coefficient": 0.2}),
}
CUTS = {
    "one pass": [],
    "a group a pass": ["--token_budget", 16],
    "plain path": ["--fast_path", "false", "--batch_size", 2, "--gradient_accumulation_steps", ROWS // 2],
}
SGD = "--optim sgd --learning_rate 0.05 --lr_scheduler_type constant --weight_decay 0 --max_steps 2"


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = preference_runs.write_inputs(tmp_path_factory.mktemp("preferences"))
    torch.manual_seed(0)
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(folder / "model", num_labels=1)
    classifier.save_pretrained(folder / "classifier")
    tiny.tokenizer(preference_runs.TEMPLATE).save_pretrained(folder / "classifier")
    return folder


def rows_for(method):
    if method == "kto":
        return rated_rows(ROWS)
    return [row | {"margin": number / 4} if method == "rm" else row for number, row in enumerate(pair_rows(ROWS))]


def model_for(inputs, method, words):
    adapter = None if "full" in words else str(inputs / "sft/checkpoint-4")
    return str(inputs / ("classifier" if method == "rm" else "model")), adapter


@pytest.fixture(scope="module")
def trl_steps(inputs):
    cases = {}
    for name, (method, words, trainer, settings) in CASES.items():
        rows, (model, adapter) = rows_for(method), model_for(inputs, method, words)
        if method == "kto":  # each tool shuffles, and gives a row the answer of the one before it
            ours, theirs = np.random.RandomState(42).permutation(ROWS), np.random.default_rng(42).permutation(ROWS)
            rows = [rows[index] for index in ours[theirs.argsort()]]
        cases[name] = {"trainer": trainer, "settings": settings, "rows": rows, "model": model, "adapter": adapter}
        cases[name]["base_is_reference"] = "base" in words
    return run_in_trl("trl_steps.py", cases, inputs)


def test_each_loss_and_its_gradients_equal_trls_under_any_cut(inputs, trl_steps, tmp_path):
    for name, (method, words, _, _) in CASES.items():
        model, adapter = model_for(inputs, method, words)
        data = preference_runs.write(tmp_path / f"{name}.jsonl", rows_for(method))
        own = [*words.replace("base", f"--ref_model {model}").split(), *(["--adapters", adapter] if adapter else [])]
        own += ["--rlhf_type", method, "--model", model, "--dataset", str(data), "--batch_size", str(ROWS)]
        own += [*SGD.split(), "--logging_steps", "1", "--report_to", "none"]
        for cut, more in CUTS.items() if name in ("rpo", "ld", "kto", "orpo", "simpo", "rm") else [("one pass", [])]:
            result = train(own, tmp_path / f"{name} {cut}", *more, callbacks=[recorder := tiny.StepRecorder()])
            steps = zip(result["log_history"], recorder.gradients, *trl_steps[name], strict=False)
            for log, gradients, their_log, their_gradients in steps:
                assert log["grad_norm"] == pytest.approx(their_log["grad_norm"], rel=1e-4), (name, cut)
                tiny.assert_same_step((log["loss"], gradients), (their_log["loss"], their_gradients))
                assert "rewards/margins" in log
                for key in log.keys() & their_log.keys() & {"rewards/margins", "logps/chosen", "nll_loss", "kl"}:
                    assert log[key] == pytest.approx(their_log[key], rel=1e-3, abs=1e-4), key
    assert all(log["kl"] > 0.1 for log in trl_steps["kto"][0])  # or the clamp would hide a wrong KL


ENGINES = {
    "ddp": ([], ("dpo", "dpo-new", "kto", "orpo", "simpo", "rm")),
    "fsdp": (["--fsdp"], ("dpo-full", "dpo-new", "kto", "rm")),
    "zero2": (["--deepspeed", "zero2"], ("dpo", "rm")),
    "zero3": (["--deepspeed", "zero3"], ("dpo-full", "dpo-other", "dpo-new", "rm")),
}


def run_flags(inputs, name):
    from_sft = ["--adapters", inputs / "sft"]
    more = {
        "dpo": [*from_sft, "--rpo_alpha", 0.5],
        "dpo-new": [],
        "dpo-full": ["--sft_type", "full"],
        "dpo-other": ["--ref_adapters", inputs / "sft"],
        "kto": [*from_sft, "--ref_model", inputs / "model"],
        "rm": ["--model", inputs / "classifier", "--sft_type", "full"],
    }
    return flags(inputs, name.partition("-")[0], *more.get(name, from_sft), "--adam_epsilon", 0.01, "--max_steps", 3)


@pytest.mark.parametrize("engine", ENGINES)
def test_two_ranks_repeat_one_process(inputs, engine, tmp_path):
    more, names = ENGINES[engine]
    halves = ["--batch_size", "3", "--eval_batch_size", "3", *more]
    words = [[*run_flags(inputs, name), *halves, "--output_dir", str(tmp_path / name)] for name in names]
    ranks.run(tmp_path / "job", preference_runs.train_all, words, deepspeed="zero" in engine)

    for name in names:
        if not (alone := inputs / f"alone-{name}").exists():
            train(run_flags(inputs, name), alone)
        expected = [pytest.approx(entry, rel=1e-3, abs=2e-5) for entry in logged(alone)]
        for entry, wanted in zip(logged(tmp_path / name), expected, strict=True):
            if entry.get("rewards/margins") == pytest.approx(0, abs=1e-5):  # rounding decides a tie
                entry["rewards/accuracies"] = wanted.expected["rewards/accuracies"]
            assert entry == wanted, name
        assert_same_weights(tmp_path / name / "checkpoint-3", alone / "checkpoint-3", 1e-5)
