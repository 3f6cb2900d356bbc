"""transformers' two Trainers with both mixins."""

import transformers

from ftswift.trainer.hub_mixin import PushToHubMixin
from ftswift.trainer.swift_mixin import SwiftMixin


class Trainer(PushToHubMixin, SwiftMixin, transformers.Trainer):
    """This is `transformers.Trainer` with `SwiftMixin` and `PushToHubMixin`."""


class Seq2SeqTrainer(PushToHubMixin, SwiftMixin, transformers.Seq2SeqTrainer):
    """This is `transformers.Seq2SeqTrainer` with `SwiftMixin` and `PushToHubMixin`."""
