"""A damaged file or a lost connection is explained in plain words, with no raw Python error."""

import json
import re
import shutil

import pytest

import loopback
from ftswift_hub import HubUnreachableError, Repo, open_hub

RAW_ERROR = re.compile(r"Traceback|\wError\b|Errno|object (has|is|at)|codec|\w\('")


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("config.json", {"hidden_size": "wide"}, "hidden_size"),
        ("config.json", {"num_attention_heads": 0}, "out of range"),
        ("config.json", {"hidden_act": "nope"}, "'nope' is missing from its files, or is not a known one"),
        ("config.json", {"hidden_size": 64}, "do not have the shapes that its config gives"),
        ("generation_config.json", b"[]", "has the wrong type"),
        ("tokenizer_config.json", b"[]", "has the wrong type"),
        ("tokenizer.json", b"\xff\xfe{\0", "is not UTF-8 text"),
        ("tokenizer.json", b'{"added_tokens": []}', "one of its files is not valid"),
        ("model.safetensors", b"short", "a file of its weights is damaged"),
    ],
)
def test_a_damaged_model_file_is_explained(sft, model_folder, tmp_path, name, damage, cause):
    path = shutil.copytree(model_folder, tmp_path / "damaged") / name
    path.write_bytes(
        damage if isinstance(damage, bytes) else json.dumps(json.loads(path.read_text()) | damage).encode()
    )

    message = sft("--model", path.parent, code=2).err.splitlines()[-1]

    assert cause in message
    assert not RAW_ERROR.search(message)


@pytest.mark.slow
def test_a_dropped_connection_is_explained(hub):
    hub.faults.append(loopback.Fault("GET /(api|openapi)/", times=float("inf"), drops="after"))

    with pytest.raises(HubUnreachableError) as failure:
        open_hub(hub.name).list_files(Repo(hub.name, f"{loopback.USER}/x"))

    assert not RAW_ERROR.search(str(failure.value)), failure.value
