"""Per-token log-probabilities, laid out like a padded batch's labels, from either path."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ftswift.fast.loss import LabelLoss, LogitLoss
from ftswift.fast.transfer import to_device
from ftswift.models import introspection


def plain_label_losses(
    model: nn.Module,
    wrapped: nn.Module,
    inputs: Mapping[str, Any],
    label_mask: Tensor,
    *,
    temperature: float = 1.0,
    logit_loss: LogitLoss | None = None,
) -> LabelLoss:
    """Runs the model's own forward pass on the padded batch, and returns the labels' cross-entropy in row order."""
    inputs = dict(inputs)
    labels = inputs.pop("labels")
    is_encoder_decoder = introspection.unwrap_peft(model).config.is_encoder_decoder
    if is_encoder_decoder and "decoder_input_ids" not in inputs:
        inputs["decoder_input_ids"] = introspection.make_decoder_input_ids(model, labels)
    logits = wrapped(**inputs, use_cache=False).logits
    rows, positions = (to_device(index, logits.device) for index in label_mask.nonzero(as_tuple=True))
    # Virtual tokens of prompt tuning come first. In a causal model, position i predicts label i + 1.
    offset = logits.shape[1] - labels.shape[1] - (not is_encoder_decoder)
    logits, targets = logits[rows, positions + offset].float(), labels.to(logits.device)[rows, positions]
    if logit_loss is None:
        losses = nn.functional.cross_entropy(logits / temperature, targets, reduction="none")
    else:
        losses = logit_loss(logits / temperature, torch.arange(len(targets)), targets)
    return LabelLoss(losses.sum(), losses, logits.argmax(-1) == targets)


def plain_scores(model: nn.Module, wrapped: nn.Module, inputs: Mapping[str, Any], label_mask: Tensor) -> LabelLoss:
    """Does the same for a sequence classifier: `per_token` holds the scores of the rows that have a label."""
    scores = wrapped(**{name: value for name, value in inputs.items() if name != "labels"}).logits.float()
    scores = scores[to_device(label_mask.nonzero()[:, 0], scores.device)]
    return LabelLoss(scores.sum(), scores, scores.new_zeros(()))


def padded_logprobs(losses: Tensor, label_rows: Tensor, label_mask: Tensor) -> Tensor:
    """Scatters the negated (labels,) `losses` into a (rows, length) tensor that is 0 outside `label_mask`.

    `label_rows` gives each label's row. The rows may come in any order, and each row's labels come in theirs.
    """
    slots = torch.empty_like(label_rows)
    slots[label_rows.argsort(stable=True)] = label_mask.flatten().nonzero().flatten()
    flat = losses.new_zeros(label_mask.numel()).index_copy(0, to_device(slots, losses.device), -losses)
    return flat.view(label_mask.shape)
