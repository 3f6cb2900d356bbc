"""Pushing from training, checked by what the repos hold."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
import yaml
from safetensors.torch import load

import runs
import tiny
from ftswift import FtswiftError, HubOptions, InputError, PushToHubMixin, SftArguments, Trainer, sft_main
from loopback import Fault
from loopback.server import sha256

BOTH = ["--push_to_hub", "--hub_model_id", "hf:x", "ms:me/x"]
RUN = "--max_steps 6 --save_steps 2 --save_total_limit 0 --batch_size 4 --dataset_test_ratio 0.25 --report_to none"
WEIGHTS = "adapter_model.safetensors"
ROOT = {
    *(WEIGHTS, "adapter_config.json", "configuration.json", "generation_config.json", "sft_args.json"),
    *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"),
    *("README.md", "logging.jsonl", "images/loss.png", ".gitattributes", "ftswift_pushed.json"),
}


def weights(step, run="out"):
    return Path(run, f"checkpoint-{step}", WEIGHTS).read_bytes()


def inside(files, place):
    return {Path(name).relative_to(place): body for name, body in files.items() if name.startswith(f"{place}/")}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "at_root", "folders"),
    [
        ("end", 6, {}),
        (None, 2, {}),
        ("every_save", 6, {}),
        ("checkpoint", 6, {"last-checkpoint": 6}),
        ("all_checkpoints", 6, {"checkpoint-2": 2, "checkpoint-4": 4, "checkpoint-6": 6}),
    ],
)
def test_each_strategy_fills_both_hubs(strategy, at_root, folders, hubs, sft):
    # The worst loss is called the best, so that the first save stays so while the run learns.
    flags = [*RUN.split(), "--learning_rate", 0.003, "--greater_is_better", "true", *BOTH]

    finished = sft(*flags, *(["--hub_strategy", strategy] if strategy else []))

    assert "Best:       out/checkpoint-2" in finished.out
    for hub in (hubs.hf, hubs.ms):
        repo = hub.repo("me/x")
        files = repo.files()
        assert {name for name in files if name.partition("/")[0] not in folders} == ROOT
        assert files[WEIGHTS] == weights(at_root)
        assert sha256(files[WEIGHTS]) in repo.large
        assert files["logging.jsonl"] == Path("out/logging.jsonl").read_bytes()
        for place, step in folders.items():
            assert inside(files, place) == runs.contents(f"out/checkpoint-{step}")
        assert len(repo.messages) <= {"end": 1, None: 2}.get(strategy, 4)
        assert f"Pushed to:  {hub.url}/" in finished.out
    assert runs.steps("out") == [2, 4, 6]
    for hub, other in ((hubs.hf, hubs.ms), (hubs.ms, hubs.hf)):
        assert not any(other.token in f"{request.headers}{request.body}" for request in hub.requests)


@pytest.mark.slow
def test_private_things_stay_and_the_repos_own_files_are_kept(hub, sft):
    own = {".gitattributes": b"*.gguf filter=lfs\n", "README.md": b"# Mine", "pytorch_model.bin": b"\0mine"}
    hub.seed("me/x", own)
    local = {
        **{"answers.jsonl": "{}", "generated_predictions.txt": "x", "train.json": "[{}]", "rows.csv": "a", ".env": "a"},
        **{"a.json.sagemaker-uploading": "", "b.md.sagemaker-uploaded": "", "data/x.md": "x", "images/cat.png": "x"},
        **{"checkpoint-9-merged/config.json": "{}", "draft.md": "x", ".gitignore": "draft*", "LICENSE": "Terms"},
        **{"squad.json": '{"data": []}', "service_account.json": "{}"},
        "NOTICE": f"token = '{hub.token}'",
        **{"notes.md": "x", "prepare_data.py": "x", "churn.model": "x", "NOTICE_to_staff.txt": "x"},
    }
    for name, text in local.items():
        Path("out", name).parent.mkdir(parents=True, exist_ok=True)
        Path("out", name).write_text(text)

    finished = sft("--dataset_test_ratio", 0.2, "--push_to_hub", "--hub_model_id", f"{hub.name}:x")

    files = hub.repo("me/x").files()
    assert files.keys() == ROOT | {"LICENSE", "pytorch_model.bin"}
    assert (files["README.md"], files["pytorch_model.bin"]) == (b"# Mine", b"\0mine")
    assert files[".gitattributes"].startswith(b"*.gguf filter=lfs\n*.safetensors filter=lfs")
    assert "NOTICE has a token in it" in finished.err
    assert all(Path("out", name).read_text() == text for name, text in local.items())


@pytest.mark.slow
def test_only_our_stale_weights_go_and_unchanged_files_are_not_sent_again(hub, cli, tmp_path):
    model, repo = tiny.model("llama"), f"{hub.name}:me/x"
    model.save_pretrained("sharded", max_shard_size="30KB")
    model.save_pretrained("whole")
    Path("whole/README.md").write_text("# My own card")
    cli("hub", "push", "sharded", repo)
    shards = sorted(name for name in hub.repo("me/x").files() if "-of-" in name)
    hub.seed("me/x", {shards[0]: b"\0replaced by someone", "other.safetensors": b"\0theirs"})

    cli("hub", "push", "whole", repo)
    hub.requests.clear()
    cli("hub", "push", "whole", repo)

    files = hub.repo("me/x").files()
    assert len(shards) > 2
    assert {name for name in files if "safetensors" in name} == {"model.safetensors", "other.safetensors", shards[0]}
    assert files["README.md"] == b"# My own card"
    assert len(hub.repo("me/x").messages) == 2
    assert not hub.sent("^(POST|PUT)")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--hub_model_id hf:x ms:x --hub_token abc", "cannot serve two hubs"),
        ("--hub_model_id x --hub_token hf_abc", "is a Hugging Face token, and would go to ModelScope"),
        ("--hub_model_id hf:x --hub_token wrong", "Hugging Face refused the token"),
        ("--hub_model_id ms:x --hub_token wrong", "ModelScope refused the token"),
        ("--hub_model_id hf:them/x", "not your organization"),
        ("--hub_model_id hf:public --hub_private_repo", "hf:me/public is public"),
        ("--hub_model_id ms:public --hub_private_repo", "ms:me/public is public"),
        ("--hub_model_id ms:public --hub_revision next", "has no branch 'next'"),
        ("--hub_model_id hf:me/x/y", "a whole repo"),
        ("--hub_model_id https://example.com/me/x", "is not a repo"),
        ("--push_to_hub false --hub_model_id x", "no effect without --push_to_hub"),
    ],
)
def test_a_push_that_cannot_work_is_refused_before_the_model_loads(flags, message, hubs, sft, tmp_path):
    for hub in (hubs.hf, hubs.ms):
        hub.seed("me/public", {})

    (line,) = sft("--push_to_hub", *flags.split(), code=2).err.splitlines()

    assert message in line
    assert not list(tmp_path.iterdir())
    assert not hubs.ms.repo("me/public").private


def test_a_missing_or_read_only_token_is_named(hubs, sft, monkeypatch):
    monkeypatch.delenv("MODELSCOPE_API_TOKEN")
    hubs.hf.role = "read"

    assert "Set MODELSCOPE_API_TOKEN" in sft("--push_to_hub", code=2).err
    assert "can only read" in sft("--push_to_hub", "--use_hf", code=2).err


@pytest.mark.slow
def test_the_default_hub_a_branch_and_a_new_repos_terms(hubs, sft, monkeypatch):
    said = sft("--push_to_hub").err
    monkeypatch.setenv("USE_HF", "yes")
    sft("--push_to_hub", "--output_dir", "second", "--hub_revision", "trial")

    assert "Created the private repo" in said
    assert f"so it has {hubs.ms.repo('me/out').licence!r}" in said
    assert WEIGHTS in hubs.ms.repo("me/out").files()
    assert WEIGHTS in hubs.hf.repo("me/second").files("trial")
    assert not hubs.hf.repo("me/second").files()
    assert hubs.ms.repo("me/out").private
    assert hubs.hf.repo("me/second").private


@pytest.mark.slow
@pytest.mark.parametrize("given", ["flag", "flag=", "config", "variable", "login"])
def test_the_token_is_in_no_file_upload_or_output(given, hub, hubs, model_folder, dataset, tmp_path, monkeypatch):
    variable = {"hf": "HF_TOKEN", "ms": "MODELSCOPE_API_TOKEN"}[hub.name]
    monkeypatch.setenv(variable, f"{hub.token}\n")
    if given != "variable":
        monkeypatch.delenv(variable)
    if given == "login":
        logins = {
            "hf": "import huggingface_hub; huggingface_hub.login({!r})",
            "ms": "import modelscope_hub; modelscope_hub.HubConfig().save_token({!r})",
        }
        subprocess.run([sys.executable, "-c", logins[hub.name].format(hub.token)], check=True)
    (config := hubs.home / "run.yaml").write_text(f"hub_token: {hub.token}")
    flags = {
        "flag": ["--hub_token", hub.token],
        "flag=": [f"--hub_token={hub.token}\n"],
        "config": ["--config", config],
    }
    # The hub quotes the token in an error, and a tracker records the command line.
    hub.faults.append(Fault("POST .*/commit/", status=500, message=f"sorry, {hub.token}"))
    script = "import sys; from ftswift_cli.main import main; code = main(); print(sys.argv); sys.exit(code)"
    words = ["sft", "--model", model_folder, "--dataset", dataset, "--output_dir", "out", *flags.get(given, [])]
    words += ["--push_to_hub", "--hub_model_id", f"{hub.name}:x", "--hub_strategy", "checkpoint"]

    shown = subprocess.run([sys.executable, "-c", script, *words], cwd=tmp_path, capture_output=True, check=True)

    written, uploaded = runs.contents(tmp_path), hub.repo("me/x").files()
    assert b"will be tried again" in shown.stderr
    assert "last-checkpoint/training_args.bin" in uploaded
    bodies = [request.body for request in hub.requests]
    for content in (shown.stdout, shown.stderr, *written.values(), *uploaded.values(), *bodies):
        assert hub.token.encode() not in content


def test_a_token_is_not_shown_in_arguments_or_errors(cli):
    Path("bad.yaml").write_text("hub_token: hf_secretsecret: [")
    shown = [
        repr(SftArguments(model="m", dataset="d", hub_token="hf_secretsecret")),
        cli("sft", "--config", "bad.yaml", code=2).err,
        cli("sft", "--hub_token=", "hf_secretsecret", code=2).err,
        cli("sft", "--model", "m", "--dataset", "d", "--use_hf", "--hub_token", "hf_secretsecret x", code=2).err,
    ]

    assert not [text for text in shown if "secretsecret" in text]


@pytest.mark.slow
def test_the_card_has_no_local_path_and_its_snippet_runs(hub, sft, cli, model_folder, tmp_path):
    hub.seed("acme/tiny", {path.name: path.read_bytes() for path in model_folder.iterdir()})
    system = "Use ``` and <b>'\"</b>"
    rows = [tiny.chat(thing, colour, system=system) for thing, colour in tiny.COLOURS.items()]
    data = tiny.write_rows(tmp_path / "[a](b) <i>.jsonl", rows)
    flags = [
        "--model",
        f"{hub.name}:acme/tiny",
        "--val_dataset",
        data,
        "--allow_val_overlap",
        "--push_to_hub",
        "--hub_model_id",
        f"{hub.name}:x",
    ]

    sft(*flags, data=data)

    card = hub.repo("me/x").files()["README.md"].decode()
    assert card == Path("out/README.md").read_text()
    metadata = yaml.safe_load(card.split("---\n")[1])
    assert metadata["base_model"] == {"hf": "acme/tiny", "ms": ["acme/tiny"]}[hub.name]
    assert metadata.get("pipeline_tag", metadata.get("tasks", [None])[0]) == "text-generation"
    assert "license" not in metadata
    assert "`[a](b) <i>.jsonl`" in card
    assert f"| eval_loss | {runs.logged('out')[-1]['eval_loss']:.4f} |" in card
    assert str(tmp_path.parent) not in card
    assert json.loads(hub.repo("me/x").files()["adapter_config.json"])["base_model_name_or_path"] == "acme/tiny"
    snippet = re.search("````python\n(.*)\n````", card, re.DOTALL)[1]
    answer = subprocess.check_output([sys.executable, "-c", snippet], text=True)
    asked = cli("infer", "--ckpt_dir", f"{hub.name}:me/x", "--prompt", "Hello!", "--max_new_tokens", 64)
    assert answer.strip() == asked.out.strip()


@pytest.mark.slow
@pytest.mark.parametrize(("first", "second"), [("hf", "ms"), ("ms", "hf")])
def test_a_run_pushed_to_one_hub_and_synced_resumes_from_the_other(
    first, second, hubs, sft, cli, model_folder, dataset
):
    flags = "--batch_size 5 --lora_dropout 0.2 --learning_rate 0.01 --num_train_epochs 2 --save_steps 3".split()  # noqa: SIM905
    sft(*flags, "--output_dir", "whole")
    pushing = ["--push_to_hub", "--hub_model_id", f"{first}:x", "--hub_strategy", "checkpoint", "--hub_private_repo"]
    with pytest.raises(runs.Killed):
        words = ["--model", model_folder, "--dataset", dataset, "--output_dir", "lost", *flags, *pushing]
        sft_main(list(map(str, words)), callbacks=[runs.KillAt(7)])
    cli("hub", "push", "lost")
    shutil.rmtree("lost")

    cli("hub", "sync", f"{first}:me/x", f"{second}:x")
    resumed = sft(*flags, "--resume_from_checkpoint", f"{second}:me/x")

    assert "at step 6 of 10" in resumed.err
    assert getattr(hubs, second).repo("me/x").private
    assert (weights(10), runs.logged("out")) == (weights(10, "whole"), runs.logged("whole"))


@pytest.mark.slow
def test_export_pushes_a_merged_model_in_place_of_the_adapter(hub, sft, cli, model_folder):
    sft()
    pushing = ["--push_to_hub", "--hub_model_id", f"{hub.name}:x"]
    cli("export", "--ckpt_dir", "out", *pushing)
    assert hub.repo("me/x").files()[WEIGHTS] == weights(2)
    assert (
        "--push_hub_strategy checkpoint"
        in sft("--output_dir", "b", "--resume_from_checkpoint", f"{hub.name}:me/x", code=2).err
    )

    cli("export", "--ckpt_dir", f"{hub.name}:me/x", "--merge_lora", "--model", model_folder, *pushing)

    files = hub.repo("me/x").files()
    assert files["model.safetensors"] == Path("x-merged/model.safetensors").read_bytes()
    assert not {WEIGHTS, "adapter_config.json"} & files.keys()


class Alone(PushToHubMixin, transformers.Trainer):
    pass


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Trainer, Alone])
def test_a_trainer_with_plain_arguments_pushes_while_training_and_on_request(kind, hub, tmp_path, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    monkeypatch.delenv("MODELSCOPE_API_TOKEN")
    pushing = {"push_to_hub": True, "hub_model_id": f"{hub.name}:x", "hub_token": hub.token}
    trainer = runs.trainer(tmp_path, kind=kind, hub_strategy="checkpoint", save_total_limit=1, **pushing)

    trainer.train()
    assert hub.repo("me/x").files()[f"last-checkpoint/{WEIGHTS}"] == weights(12, tmp_path)
    trainer.model.get_parameter(name := next(n for n, _ in trainer.model.named_parameters() if "lora" in n)).data += 1
    address = trainer.push_to_hub("By hand", blocking=False, license="mit", tags="demo").result()

    files = hub.repo("me/x").files()
    assert address.startswith(hub.url)
    assert address.endswith(trainer.hub_model_id)
    assert hub.repo("me/x").messages[-1] == "By hand"
    assert torch.equal(load(files[WEIGHTS])[name.replace(".default", "")], trainer.model.get_parameter(name))
    assert files[WEIGHTS] == (tmp_path / WEIGHTS).read_bytes()
    assert b"license: mit\ntags:\n- ftswift\n- demo\n" in files["README.md"]
    assert not any(hub.token.encode() in body for body in (*files.values(), *runs.contents(tmp_path).values()))
    (tmp_path / "README.md").write_text("# Mine")
    trainer.save_model()
    assert hub.repo("me/x").files()["README.md"] == (tmp_path / "README.md").read_bytes() == b"# Mine"


@pytest.mark.slow
def test_a_run_that_saves_nothing_still_pushes_its_final_model(hubs, tmp_path):
    arguments = tiny.training_arguments(tmp_path / "name", push_to_hub=True, learning_rate=0.1)
    model = tiny.model("llama")

    Alone(model, arguments, tiny.padded, tiny.token_rows(), hub_options=HubOptions(use_hf=True)).train()

    pushed = load(hubs.hf.repo("me/name").files()["model.safetensors"])
    assert torch.equal(pushed["model.norm.weight"], model.model.norm.weight)
    assert not hubs.ms.requests


def test_weights_that_overflow_in_the_last_step_are_not_pushed(hubs, tmp_path):
    model = runs.MODELS["full"]()
    overflow = runs.At({2: lambda: model.model.norm.weight.data.fill_(torch.inf)})
    pushing = {"push_to_hub": True, "hub_model_id": "hf:x", "save_strategy": "no", "max_steps": 2}

    with pytest.raises(FtswiftError, match="A weight became NaN or infinite by step 2"):
        runs.trained(tmp_path, model, kind=Trainer, callbacks=[overflow], **pushing)

    assert "model.safetensors" not in hubs.hf.repo("me/x").files()


@pytest.mark.slow
def test_push_best_needs_no_metric_and_the_repo_can_be_changed_by_attribute(hubs, tmp_path):
    often = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2, "max_steps": 6}
    arguments = tiny.training_arguments(tmp_path, push_to_hub=True, hub_model_id="hf:x", learning_rate=0.03, **often)
    data = tiny.padded, tiny.token_rows(), tiny.token_rows(seed=1)
    trainer = Alone(runs.MODELS["lora"](), arguments, *data, hub_options=HubOptions(push_hub_strategy="push_best"))

    trainer.train()
    trainer.hub_model_id = "ms:y"
    trainer.push_to_hub()

    _, best = min((log["eval_loss"], log["step"]) for log in trainer.state.log_history if "eval_loss" in log)
    assert best < 6
    assert hubs.hf.repo("me/x").files()[WEIGHTS] == weights(best, tmp_path)
    assert hubs.ms.repo("me/y").files()[WEIGHTS] == weights(6, tmp_path)


def test_a_gitignore_that_is_broken_or_names_the_weights_is_refused_before_training(hubs, sft):
    Path("out").mkdir()
    Path("out/.gitignore").write_text("*.log\nlogs\\\n")

    assert ".gitignore, line 2" in sft("--push_to_hub", code=2).err
    Path("out/.gitignore").write_text("*.safetensors\n")
    assert "names the weights" in sft("--push_to_hub", code=2).err
    assert not runs.steps("out")


@pytest.mark.slow
def test_a_models_folder_sends_only_the_model_and_never_leaves_a_repo_without_weights(hubs, cli, model_folder):
    shutil.copytree(model_folder, "model")
    for name in ("data/train.txt", "customers.db", "old/optimizer.pt", "keys.json"):
        Path("model", name).parent.mkdir(exist_ok=True)
        Path("model", name).write_text("{}")

    assert "not pushed: customers.db, data/train.txt" in cli("hub", "push", "model", "hf:x").err
    Path("model/.gitignore").write_text("*.safetensors")
    assert "model.safetensors cannot be pushed" in cli("hub", "push", "model", "hf:x", code=2).err
    assert "model.safetensors cannot be pushed" in cli("hub", "sync", "model", "hf:x", code=2).err

    ours = {"README.md", ".gitattributes", "ftswift_pushed.json"}
    assert hubs.hf.repo("me/x").files().keys() == {path.name for path in model_folder.iterdir()} | ours


def test_hub_options_are_checked():
    with pytest.raises(InputError, match="choose from end"):
        HubOptions(push_hub_strategy="often")
