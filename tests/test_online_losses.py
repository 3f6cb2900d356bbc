"""On the same completions, GRPO's and GKD's loss and gradients equal TRL's, however a step is cut and on two ranks."""

import pytest

import online_runs
import preference_runs
import ranks
import tiny
from engine_runs import assert_same_weights
from ftswift.objectives import gkd, grpo
from online_runs import completions, flags, override
from preference_runs import logged, run_in_trl, train

pytestmark = pytest.mark.slow

# A narrow range, so that the second step on the same completions is clipped on both sides.
CLIPPED = (
    "--num_iterations 2 --epsilon 0.01 --epsilon_high 0.02",
    {"num_iterations": 2, "epsilon": 0.01, "epsilon_high": 0.02},
)
GRPO_CASES = {
    **{
        f"{loss}-{beta}": (
            f"--loss_type {loss} --beta {beta} {CLIPPED[0]}",
            {"loss_type": loss, "beta": beta, **CLIPPED[1]},
        )
        for loss in ("grpo", "dapo", "dr_grpo", "bnpo")
        for beta in (0, 0.04)
    },
    "defaults": ("", {}),
    "full": ("--sft_type full", {}),
    "gspo": (
        f"--importance_sampling_level sequence {CLIPPED[0]}",
        {"importance_sampling_level": "sequence", **CLIPPED[1]},
    ),
    **{f"scale-{how}": (f"--scale_rewards {how}", {"scale_rewards": how}) for how in ("batch", "none")},
    **{
        f"filter-{loss}": (
            f"--overlong_filter true --loss_type {loss}",
            {"mask_truncated_completions": True, "loss_type": loss},
        )
        for loss in ("grpo", "dapo")
    },
}
GRPO_DEFAULTS = {
    "loss_type": "grpo",
    "beta": 0.04,
    "temperature": 0.9,
    "num_generations": 4,
    "max_completion_length": 8,
}
GKD_CASES = {
    **{f"gkd-{beta}": (f"--beta {beta}", {"beta": beta}) for beta in (0, 0.04, 0.5, 1)},
    "gkd-full": ("--sft_type full --temperature 1", {"beta": 0.5, "temperature": 1.0}),
}
CUTS = {
    "one pass": [],
    "small passes": ["--token_budget", 16],
    "plain path": ["--fast_path", "false", "--batch_size", 3, "--gradient_accumulation_steps", 4],
}
SGD = "--optim sgd --learning_rate 0.02 --lr_scheduler_type constant --weight_decay 0 --max_steps 2"
COMPARED_LOGS = {"reward", "kl", "completions/mean_length", "completions/clipped_ratio", "frac_reward_zero_std"}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return online_runs.write_inputs(tmp_path_factory.mktemp("online"))


@pytest.fixture
def sampled(monkeypatch):
    """Collects each step's new completions."""
    steps = []
    for kind in (grpo.GrpoObjective, gkd.GkdObjective):

        def collecting(self, *args, prepare=kind.prepare_step):
            batches = prepare(self, *args)
            rows = [
                {"prompt_ids": it.prompt["input_ids"], "completion_ids": it.ids, "reward": it.reward}
                for it in self.rollouts
            ]
            steps.extend([] if getattr(self, "iteration", 0) else [rows])
            return batches

        monkeypatch.setattr(kind, "prepare_step", collecting)
    return steps


def test_each_loss_and_its_gradients_equal_trls_under_any_cut(inputs, sampled, tmp_path):
    ours, cases = {}, {}
    for name, (words, settings) in (GRPO_CASES | GKD_CASES).items():
        adapter, is_gkd = None if "full" in name else str(inputs / "sft/checkpoint-4"), name in GKD_CASES
        more = [*words.split(), *SGD.split(), *["--adapters", adapter] * bool(adapter), *["--lmbda", 1] * is_gkd]
        for cut, cut_flags in (
            CUTS.items() if name in ("grpo-0.04", "bnpo-0", "filter-grpo", "gkd-0.5") else [("one pass", [])]
        ):
            own = override(flags(inputs, "gkd" if is_gkd else "grpo", *more), *cut_flags)
            result = train(own, tmp_path / f"{name} {cut}", callbacks=[recorder := tiny.StepRecorder()])
            ours[name, cut] = result["log_history"][:2], recorder.gradients
            case = {"model": str(inputs / "model"), "adapter": adapter, "steps": sampled.copy()}
            case |= {"teacher": str(inputs / "teacher")} if is_gkd else {}
            case["settings"] = ({"temperature": 0.9} if is_gkd else GRPO_DEFAULTS) | settings
            assert cases.setdefault(name, case) == case  # the cut does not change the samples
            sampled.clear()

    theirs = run_in_trl("trl_online_steps.py", cases, tmp_path)

    for (name, cut), own in ours.items():
        for log, gradients, their_log, their_gradients in zip(*own, *theirs[name], strict=True):
            # The advantages cancel, so a loss may be 0.
            assert log["loss"] == pytest.approx(their_log["loss"], rel=1e-4, abs=1e-6), (name, cut)
            tiny.assert_same_step((1, gradients), (1, their_gradients))
            for key in (
                COMPARED_LOGS & their_log.keys() - {"kl"} if "filter" in name else COMPARED_LOGS & their_log.keys()
            ):
                assert log[key] == pytest.approx(their_log[key], rel=1e-3, abs=1e-6), (name, key)
            assert log.get("sampling/logp_difference", 0) < 1e-5
    last = theirs["grpo-0.04"][0][-1]
    assert last["clip_ratio/low_mean"] > 0 and last["clip_ratio/high_mean"] > 0 and last["kl"] > 0
    assert 0 < theirs["filter-grpo"][0][0]["completions/clipped_ratio"] < 1


RUNS = {
    "grpo": "grpo --adapters SFT --val_dataset TEST",
    "iterations": "grpo --sft_type full --num_iterations 2 --overlong_filter true --loss_type dapo",
    "gkd": "gkd --dataset_test_ratio 0.2 --sft_alpha 0.3",
}


def run_flags(inputs, name):
    files = {"SFT": "sft", "TEST": "prompts_test.jsonl"}
    return flags(
        inputs, *(inputs / files[it] if it in files else it for it in RUNS[name].split()), "--adam_epsilon", 0.01
    )


@pytest.mark.parametrize("engine", ["", "--deepspeed zero2"])
def test_two_ranks_repeat_one_process(inputs, engine, tmp_path):
    """A rank's six completions hold a group and a half."""
    words = [
        override(run_flags(inputs, it), "--batch_size", 6, "--output_dir", tmp_path / it, *engine.split())
        for it in RUNS
    ]
    ranks.run(tmp_path / "job", preference_runs.train_all, words, deepspeed=bool(engine))

    for name in RUNS:
        if not (alone := inputs / f"alone-{name}").exists():
            train(run_flags(inputs, name), alone)
        assert completions(tmp_path / name) == completions(alone), name
        assert logged(tmp_path / name) == [pytest.approx(entry, rel=1e-3, abs=2e-5) for entry in logged(alone)], name
        assert_same_weights(tmp_path / name / "checkpoint-4", alone / "checkpoint-4", 1e-5)
