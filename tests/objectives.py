"""Two objectives over log-probabilities, data for them, and their losses written with plain transformers."""

from contextlib import nullcontext

import torch
from torch.nn.functional import logsigmoid

import tiny
from ftswift import Objective, SwiftOptions, Trainer


class Weighted(Objective):
    """A row's weight times a function of each token that no scaling of cross-entropy's gradient could imitate."""

    columns = ("weight",)

    def loss(self, outputs, batch):
        weights = batch["weight"].unsqueeze(1)
        return (weights * outputs.square() * torch.arange(outputs.shape[1])).sum()


class Pairwise(Objective):
    def __init__(self, reference=True):
        self.reference = reference

    def prepare(self, batch, policy):
        logps = policy.logprobs(batch, reference=True).sum(1) if self.reference else torch.zeros(len(batch))
        return batch.with_extras(reference=logps)

    def denominator(self, batch):
        return batch.num_groups

    def loss(self, outputs, batch):
        first, second = (outputs.sum(1) - batch["reference"]).view(-1, 2).unbind(1)
        return -logsigmoid(0.1 * (first - second)).sum(), {"margin": first - second}


def weighted_rows(count=8):
    return [row | {"weight": 0.5 + index} for index, row in enumerate(tiny.token_rows(count, prefix=14))]


def pairs(count=6, seed=0):
    """A pair's rows are neither neighbours in the prefix tree nor of similar length."""
    rows = tiny.token_rows(2 * count, prefix=14, seed=seed)
    return [[rows[index], rows[-1 - index]] for index in range(count)]


def collate(items):
    if isinstance(items[0], dict):
        return tiny.padded(items) | {"weight": torch.tensor([row["weight"] for row in items])}
    rows = [row for pair in items for row in pair]
    return tiny.padded(rows) | {"group_ids": torch.arange(len(rows)) // 2}


def plain_logprobs(model, row):
    """Of one row alone, by the position of each label."""
    ids, labels = (torch.tensor([row[name]]) for name in ("input_ids", "labels"))
    logprobs, shift = model(input_ids=ids, labels=labels).logits[0].log_softmax(-1), not model.config.is_encoder_decoder
    return {at: logprobs[at - shift, label] for at, label in enumerate(row["labels"]) if label != -100 and at >= shift}


def plain_weighted_loss(model, rows):
    terms = [row["weight"] * logp**2 * at for row in rows for at, logp in plain_logprobs(model, row).items()]
    return torch.stack(terms).mean()


def plain_margins(model, items):
    def logp(row, reference):
        with model.disable_adapter() if reference else nullcontext(), torch.set_grad_enabled(not reference):
            return sum(plain_logprobs(model, row).values())

    references = [[logp(row, True) if hasattr(model, "peft_config") else 0 for row in pair] for pair in items]
    return torch.stack(
        [logp(a, False) - x - logp(b, False) + y for (a, b), (x, y) in zip(items, references, strict=True)]
    )


def plain_pairwise_loss(model, items):
    return -logsigmoid(0.1 * plain_margins(model, items)).mean()


def plain_step(model, loss_of, items):
    model.train().zero_grad()
    (loss := loss_of(model, items)).backward()
    result = loss.item(), tiny.gradients(model)
    model.zero_grad()
    return result


def trainer(folder, model, objective, items, *, options=None, callbacks=(), eval_items=None, **arguments):
    return Trainer(
        model,
        tiny.training_arguments(folder, **arguments),
        collate,
        items,
        eval_items,
        callbacks=list(callbacks),
        swift_options=SwiftOptions(objective=objective, **options or {}),
    )


def first_step(*args, **keywords):
    built = trainer(*args, callbacks=[recorder := tiny.StepRecorder()], **keywords)
    built.train()
    return built.state.log_history[0]["loss"], recorder.gradients[0]
