"""With default flags, a push publishes nothing, and replaces no other run."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

import runs
import tiny
from ftswift import InputError, Trainer
from ftswift.publishing.privacy import strip_local_paths
from test_pushing import ROOT, WEIGHTS, weights

pytestmark = pytest.mark.slow


def at_root(files):
    return {name: body for name, body in files.items() if not name.startswith(("checkpoint-", "last-checkpoint"))}


def test_a_private_run_stays_private_through_every_command(hub, sft, cli, model_folder):
    sft("--push_to_hub", "--hub_model_id", f"{hub.name}:run")
    cli("export", "--ckpt_dir", "out", "--merge_lora", "--output_dir", "merged", "--verify", "false")
    shutil.move("merged", "moved")
    public = hub.seed("me/public", {})
    commands = {
        "checkpoint": "hub push out/checkpoint-2",
        "export": "export --ckpt_dir out --push_to_hub --hub_model_id",
        "remote": f"export --ckpt_dir {hub.name}:me/run --push_to_hub --hub_model_id",
        "merged": "hub push moved",
        "sync": "hub sync out",
        "again": "hub push out",
    }

    for words in commands.values():
        assert "me/public is public" in cli(*words.split(), f"{hub.name}:me/public", code=2).err
    starts = (["--model", "moved"], ["--resume_only_model", "--resume_from_checkpoint", "out"])
    for start in (*starts, [*starts[1][:2], f"{hub.name}:me/run"]):
        pushing = ["--output_dir", "next", "--push_to_hub", "--hub_model_id", f"{hub.name}:me/public"]
        assert "me/public is public" in sft(*start, *pushing, code=2).err
    for number, start in enumerate(starts):
        sft(*start, "--output_dir", f"next{number}", "--max_steps", 1)
        assert "me/public is public" in cli("hub", "push", f"next{number}", f"{hub.name}:me/public", code=2).err
    assert not public.files()
    cli(*commands["export"].split(), f"{hub.name}:me/new")
    said = cli(*commands["checkpoint"].split(), f"{hub.name}:me/open", "--hub_private_repo", "false").err

    assert [hub.repo(f"me/{name}").private for name in ("run", "new", "open")] == [True, True, False]
    assert said.index("the system prompt goes there") < said.index("Pushed to")


def test_a_repos_root_holds_no_local_path_and_a_sync_only_the_run(hubs, sft, cli, model_folder, dataset, tmp_path):
    Path("clients").mkdir()
    Path("clients/named.md").write_text("Named")
    Path("clients/tokens.txt").write_text("</new>")
    shutil.copy(dataset, "clients/rows.jsonl")
    flags = ["--output_dir", tmp_path / "out", "--additional_saved_files", "clients/named.md"]
    flags += ["--new_special_tokens", "clients/tokens.txt", "--hub_private_repo", "false"]
    said = sft(*flags, "--push_to_hub", "--hub_model_id", "hf:run", data="clients/rows.jsonl").err
    for name in ("customers.json", "corpus.txt", "report.html", "notes.md", "prepare_data.py", "docs/guide.md"):
        Path("out", name).parent.mkdir(exist_ok=True)
        Path("out", name).write_text("{}")
    shutil.copytree("out", "all/first")

    cli("hub", "sync", "out", "hf:me/synced")
    cli("export", "--ckpt_dir", "out", "--merge_lora", "--push_to_hub", "--hub_model_id", "hf:merged")
    cli("hub", "sync", "out/checkpoint-2", "hf:me/one")
    cli("hub", "push", "out/checkpoint-2", "hf:me/named")
    nested = cli("hub", "sync", "all", "hf:me/all", "--dry_run").out

    assert hubs.hf.repo("me/run").files().keys() == ROOT | {"named.md"}
    synced = {"README.md", "logging.jsonl", "images/loss.png", "sft_args.json", ".gitattributes"}
    assert at_root(hubs.hf.repo("me/synced").files()).keys() == synced
    assert "first/checkpoint-2/optimizer.pt" in nested
    assert "customers" not in nested
    for repo in ("run", "synced", "merged", "one", "named"):
        for name, body in at_root(hubs.hf.repo(f"me/{repo}").files()).items():
            assert str(tmp_path.parent).encode() not in body, name
            assert b"clients" not in body, name
    assert json.loads(hubs.hf.repo("me/run").files()["sft_args.json"])["ftswift"]["system"] == tiny.SYSTEM
    assert said.count("the system prompt goes there") == 1
    assert said.index("the system prompt goes there") < said.index("step 1/")
    assert cli("hub", "sync", "out", "hf:me/synced", "--include", "docs").out.split() == ["add", "docs/guide.md"]
    asking = ["infer", "--ckpt_dir", "hf:me/run", "--prompt", "Hi", "--max_new_tokens", 1]
    assert "is not a folder on this machine" in cli(*asking, code=2).err  # and not a stranger's repo of that name
    cli(*asking, "--model", model_folder)


def test_a_default_name_never_replaces_another_run(hub, sft, cli):
    pushing = ["--push_to_hub", "--use_hf", hub.name == "hf"]
    sft(*pushing, "--output_dir", "a/out")

    assert "holds another run" in sft(*pushing, "--output_dir", "b/out", "--seed", 1, code=2).err
    assert not Path("b").exists()
    sft(*pushing, "--output_dir", "a/out", "--resume_from_checkpoint", "auto", "--max_steps", 3)
    assert hub.repo("me/out").files()[WEIGHTS] == weights(3, "a/out")
    sft(*pushing, "--output_dir", "b/out", "--seed", 1, "--hub_model_id", "out")
    assert hub.repo("me/out").files()[WEIGHTS] == weights(2, "b/out")


def test_a_users_trainer_makes_a_private_repo_and_leaves_another_runs_alone(hubs, tmp_path, monkeypatch, model_folder):
    monkeypatch.setenv("USE_HF", "1")
    settings = {"kind": Trainer, "push_to_hub": True, "max_steps": 1}
    model = tiny.with_lora(transformers.AutoModelForCausalLM.from_pretrained(model_folder))

    def override_attr():
        runs.trained(tmp_path / "a/out", model, **settings)

    with pytest.raises(Exception, match="holds another run"):  # it found the repo empty when it began
        runs.trained(tmp_path / "b/out", callbacks=[runs.At({1: override_attr})], **settings)
    with pytest.raises(InputError, match="holds another run"):
        runs.trained(tmp_path / "c/out", **settings)
    runs.trained(tmp_path / "a/out", model, resume=True, **settings | {"max_steps": 2})

    repo = hubs.hf.repo("me/out")
    assert repo.private
    assert repo.files()[WEIGHTS] == weights(2, tmp_path / "a/out")
    assert not [name for name, body in repo.files().items() if str(tmp_path.parent).encode() in body]


def test_the_stock_push_under_the_swift_mixin_makes_a_private_repo(hubs, tmp_path):
    # In a new process, since the stock Trainer's client reads its endpoint when it is imported.
    script = f"""
import runs
runs.trainer({str(tmp_path)!r}, push_to_hub=True, hub_model_id="me/unset")
runs.trainer({str(tmp_path)!r}, push_to_hub=True, hub_model_id="me/open", hub_private_repo=False)
"""
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parent, check=True)

    assert [hubs.hf.repo(name).private for name in ("me/unset", "me/open")] == [True, False]


def test_a_models_own_code_goes_and_other_scripts_stay(hubs, cli, model_folder):
    shutil.copytree(model_folder, "model")
    config = json.loads(Path("model/config.json").read_text()) | {"auto_map": {"AutoModel": "modeling_x.Model"}}
    code = {"modeling_x.py": "from .layers import Layer", "layers.py": "", "prepare_data.py": "", "notes.md": "x"}
    for name, text in (code | {"config.json": json.dumps(config)}).items():
        Path("model", name).write_text(text)

    cli("hub", "push", "model", "hf:x")

    assert hubs.hf.repo("me/x").files().keys() & code.keys() == {"modeling_x.py", "layers.py"}


def test_a_references_folders_are_cut_from_the_pushed_record(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "acme/base").mkdir(parents=True)

    def pushed(**flags):
        return json.loads(strip_local_paths({"sft_args.json": json.dumps(flags).encode()})["sft_args.json"])

    assert pushed(ref_model="acme/base", ref_adapters="acme/sft") == {"ref_model": "./base", "ref_adapters": "sft"}
    assert pushed(ref_model=str(tmp_path / "acme/base")) == {"ref_model": "./base"}
    kept = {"ref_model": "owner/name", "ref_adapters": "hf:me/x@v1", "metric_for_best_model": "loss"}
    assert pushed(**kept) == kept
