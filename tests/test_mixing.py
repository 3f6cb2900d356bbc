"""`--interleave_prob` mixes data sets anew in each epoch, and `--dataset_shuffle false` keeps their order."""

import json
import re
from collections import Counter
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import runs
import tiny
from ftswift import InputError, SftArguments, sft_main

SIZES = {"a": 4, "b": 20}


class Seen(transformers.TrainerCallback):
    """Notes the rows that reach the model, by epoch."""

    def __init__(self):
        self.epochs = []

    def on_train_begin(self, args, state, control, model, **_):
        model.get_input_embeddings().register_forward_pre_hook(self.note)

    def on_epoch_begin(self, args, state, control, **_):
        self.epochs.append([])

    def note(self, module, inputs):
        self.epochs[-1] += re.findall(r"is (\w+)\?", tiny.tokenizer().decode(inputs[0].flatten()))


@pytest.fixture
def train(cli, model_folder):
    for name, size in SIZES.items():
        rows = ({"question": f"What is {name}{number}?", "answer": "red"} for number in range(size))
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    usual = {"model": model_folder, "dataset": ["a.jsonl", "b.jsonl"], "batch_size": 4, "fast_path": False}

    def run(*callbacks, **flags):
        sft_main(SftArguments(**usual | {"report_to": "none"} | flags), callbacks=[seen := Seen(), *callbacks])
        return seen.epochs

    return run


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "shares", "counts"), [("first", "0.25 0.75", (4, 12)), ("all", "1 2", (10, 20))])
def test_each_epoch_has_the_shares_and_is_drawn_afresh(strategy, shares, counts, train):
    epochs = train(interleave_prob=shares, stopping_strategy=f"{strategy}_exhausted", num_train_epochs=2)

    for rows in epochs:
        for (name, size), count in zip(SIZES.items(), counts, strict=True):
            own = Counter(row for row in rows if row[0] == name)
            assert (own.total(), len(own)) == (count, min(count, size))
            assert max(own.values()) - min(own.values()) <= 1
    assert epochs[0] != epochs[1] and (strategy == "all" or set(epochs[0]) != set(epochs[1]))


@pytest.mark.slow
def test_a_mix_resumes_exactly_in_a_later_epoch_and_keeps_its_shares(train):
    flags = {"interleave_prob": [0.25, 0.75], "num_train_epochs": 3, "save_steps": 3, "fast_path": True}
    train(output_dir="whole", **flags)
    with pytest.raises(runs.Killed):
        train(runs.KillAt(7), output_dir="run", **flags)

    with pytest.raises(InputError, match=r"is 0.75 0.25, but the run to resume had it 0.25 0.75"):
        train(output_dir="run", resume_from_checkpoint="auto", **flags | {"interleave_prob": [0.75, 0.25]})
    train(output_dir="run", resume_from_checkpoint="auto", fast_path=True)

    whole, resumed = (load_file(f"{run}/checkpoint-12/adapter_model.safetensors") for run in ("whole", "run"))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


@pytest.mark.slow
def test_a_stream_draws_by_the_shares_and_reaches_every_row(train):
    (rows,) = train(interleave_prob="3,1", streaming=True, shuffle_buffer_size=4, max_steps=4, batch_size=50)

    assert len(set(rows)) == sum(SIZES.values())
    assert sum(row[0] == "a" for row in rows) == pytest.approx(150, abs=20)


@pytest.mark.slow
def test_without_shuffling_a_sample_is_the_first_rows_in_order(train):
    flags = {"dataset": ["b.jsonl#6", "a.jsonl"], "dataset_shuffle": False, "num_train_epochs": 1}
    in_order = [*(f"b{n}" for n in range(6)), *(f"a{n}" for n in range(4))]

    assert train(**flags, output_dir="ours") == [in_order]
    (theirs,) = train(**flags, defaults="ms-swift", output_dir="theirs")  # whose data loader still shuffles
    assert theirs != in_order and sorted(theirs) == sorted(in_order)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"interleave_prob": [1]}, "1 share.* for 2 data set"),
        ({"interleave_prob": [-1, 2]}, "a share of at least 0"),
        ({"interleave_prob": "1 nan"}, "a share of at least 0"),
        ({"interleave_prob": [1, 1], "group_by_length": True}, "cannot be grouped by length"),
        ({"interleave_prob": [1, 1e-9], "stopping_strategy": "all_exhausted"}, "over 1,000 times"),
    ],
)
def test_a_mix_that_cannot_be_drawn_is_refused(flags, message, train):
    with pytest.raises(InputError, match=message):
        train(**flags)
