"""Runs a model on the tuned path: a micro-batch goes in, and its labels' losses come out."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ftswift.data.constants import IGNORE_INDEX
from ftswift.data.images.processor import VisionProcessor
from ftswift.fast.attention import PackedCall, packed_attention
from ftswift.fast.autograd_functions import Executor
from ftswift.fast.batching import Batch, MicroBatch, TokenLimits, split_packed, split_padded
from ftswift.fast.gradient_checkpointing import NO_RECOMPUTATION, Recomputation, checkpointed_forwards
from ftswift.fast.images import separate_image_rows, split_with_images
from ftswift.fast.kernels.attention import AttentionKernel
from ftswift.fast.layers import Fusion, fused_forwards, run_lm_head
from ftswift.fast.loss import LabelLoss, LogitLoss, chunked_cross_entropy
from ftswift.fast.packing import Layout
from ftswift.fast.transfer import to_device
from ftswift.models import classifier, introspection
from ftswift.utils import compat

# Logits in a chunk. On a CPU this keeps a chunk under the size at which malloc maps fresh pages.
CPU_CHUNK_LOGITS = 2**23 - 2**16
ACCELERATOR_CHUNK_LOGITS = 2**27
MIN_CHUNK_ROWS = 32


@dataclass(frozen=True, kw_only=True)
class Optimizations:
    """The parts of the tuned path that are switched on for a model."""

    attention: AttentionKernel | None = None
    """The kernel for packed rows with shared prefixes, or None to pad the rows."""
    pads_images: bool = False
    """Packs only the rows without an image, for a model in which an image's tokens attend to one another both ways."""
    row_boundaries: bool = False
    """Packs whole rows, and tells linear-attention layers where each begins."""
    label_logits: bool = False
    """Computes logits only at labelled positions."""
    label_mlp: bool = False
    """Runs the last layer's MLP only at labelled positions."""
    fused_lora: bool = False
    """Fuses single LoRA layers."""
    fused_layers: bool = False
    """Fuses entire decoder layers. It needs `fused_lora` and an `attention` kernel."""
    executor: Executor = field(default_factory=Executor)
    """Runs the fused layers and the loss."""
    single_head_call: bool = False
    """The model calls its LM head once, on all labelled positions, instead of the loss calling it for each chunk."""


class TunedModel(nn.Module):
    """Runs a language model, with or without an adapter, under a set of `Optimizations`.

    The model is patched only for the length of a micro-batch, so saves, generation and callbacks see a stock model.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizations: Optimizations,
        smoothing: float = 0.0,
        vision: VisionProcessor | None = None,
    ) -> None:
        super().__init__()
        self.model = model
        self.optimizations = optimizations
        self.smoothing = smoothing
        self.vision = vision

    @property
    def score_head(self) -> nn.Module | None:
        """A classifier's head. With one, a label marks a position to score, and `per_token` holds its scores."""
        return classifier.score_head(introspection.unwrap_peft(self.model))

    def split(self, batch: Batch, limits: TokenLimits, group_ids: Sequence[int] | None = None) -> list[MicroBatch]:
        """Splits a padded batch into micro-batches. Rows with no label are left out, so the list may be empty."""
        split_text = partial(self._split_text, limits=limits, group_ids=group_ids)
        if self.vision is None:
            return split_text(batch)
        return split_with_images(batch, split_text, self.vision, introspection.unwrap_peft(self.model))

    def _split_text(self, batch: Batch, limits: TokenLimits, group_ids: Sequence[int] | None) -> list[MicroBatch]:
        optimizations = self.optimizations
        if self.score_head is not None:  # position i predicts label i + 1
            batch = {**batch, "labels": nn.functional.pad(batch["labels"], (1, 0), value=IGNORE_INDEX)}
        if optimizations.attention is not None:
            pack = partial(
                split_packed, limits=limits, group_ids=group_ids, share_prefixes=not optimizations.row_boundaries
            )
            if not optimizations.pads_images:
                return pack(batch)
            text_rows, image_rows = separate_image_rows(batch, group_ids)
            return pack(text_rows) + split_padded(image_rows, limits, None, group_ids)
        is_encoder_decoder = introspection.unwrap_peft(self.model).config.is_encoder_decoder
        decoder_inputs = partial(introspection.make_decoder_input_ids, self.model) if is_encoder_decoder else None
        return split_padded(batch, limits, decoder_inputs, group_ids)

    @contextmanager
    def patched(self, micro_batch: MicroBatch, recomputation: Recomputation = NO_RECOMPUTATION) -> Iterator[None]:
        """Switches this model's attention, fuses its layers and hooks its last MLP, within the block.

        The block must cover the backward pass too, where gradient checkpointing runs the layers again.
        """
        with ExitStack() as stack:
            if micro_batch.layout is not None:
                stack.enter_context(packed_attention(introspection.unwrap_peft(self.model).config.get_text_config()))
            optimizations, device = self.optimizations, self._device
            slots = to_device(micro_batch.label_slots.unique(), device) if optimizations.label_mlp else None
            fuses_layers = optimizations.fused_layers and micro_batch.layout is not None
            fusion = Fusion(executor=optimizations.executor, decoder_layers=fuses_layers, last_slots=slots)
            forwards = fused_forwards(self.model, fusion) if optimizations.fused_lora else {}
            stack.enter_context(checkpointed_forwards(self.model, forwards, recomputation))
            if slots is not None and (mlp := introspection.last_mlp(self.model)) is not None:
                stack.enter_context(_compute_only_at(mlp, slots))
            yield

    def forward(
        self,
        micro_batch: MicroBatch,
        wrapped: nn.Module | None = None,
        *,
        per_token_grad: bool = False,
        temperature: float = 1.0,
        logit_loss: LogitLoss | None = None,
    ) -> LabelLoss:
        """Runs the model's own forward pass, and takes the labels' cross-entropy from the LM head's input.

        `wrapped` is an engine's wrapper of the model. A hook makes the loss the model's output, so that the wrapper
        sees it come out of the model. So the engines wrap the user's model, and no save has names to unwrap.
        """
        base = introspection.unwrap_peft(self.model)
        device = self._device
        inputs: dict[str, Any] = {name: to_device(tensor, device) for name, tensor in micro_batch.inputs.items()}
        slots, targets = to_device(micro_batch.label_slots, device), to_device(micro_batch.targets, device)
        if micro_batch.layout is not None and self.optimizations.attention is not None:
            inputs["ftswift_packed"] = PackedCall(micro_batch.layout, self.optimizations.attention)
            # Given no mask, transformers reads the positions back from the device, to look for packed rows.
            inputs.setdefault("attention_mask", torch.ones_like(inputs["input_ids"], dtype=torch.bool))
            if self.optimizations.row_boundaries:
                inputs |= _row_boundaries(micro_batch.layout, device)
        settings: dict[str, Any] = {
            "per_token_grad": per_token_grad,
            "temperature": temperature,
            "logit_loss": logit_loss,
        }
        with ExitStack() as stack:
            head, head_inputs, losses = base.get_output_embeddings(), [], []
            scores: list[Tensor] = []
            if (score_head := self.score_head) is not None:
                stack.enter_context(score_head.register_forward_hook(lambda _, __, output: scores.append(output)))
            elif self.optimizations.label_logits and self.optimizations.single_head_call:
                stack.enter_context(_select_positions(head, slots))
            elif self.optimizations.label_logits:
                head_inputs = stack.enter_context(capture_head_input(head))

            def take_loss(_: nn.Module, __: Any, output: Any) -> dict[str, Tensor]:
                stack.close()
                losses.append(
                    _scores_at(slots, *scores)
                    if scores
                    else self._loss(slots, targets, output.logits, *head_inputs, **settings)
                )
                return {"loss": losses[0].per_token if per_token_grad else losses[0].total}

            with (
                self.model.register_forward_hook(take_loss, prepend=True),
                compat.uncompiled(self.model, wrapped) as module_to_call,
            ):
                output = module_to_call(**inputs, use_cache=False)
        if per_token_grad:
            return replace(losses[0], total=output["loss"].sum(), per_token=output["loss"])
        return replace(losses[0], total=output["loss"])

    @property
    def _device(self) -> torch.device:
        return introspection.unwrap_peft(self.model).device

    def _loss(
        self,
        slots: Tensor,
        targets: Tensor,
        logits: Tensor,
        head_input: Tensor | None = None,
        *,
        temperature: float,
        **settings: Any,
    ) -> LabelLoss:
        base = introspection.unwrap_peft(self.model)
        head, config = base.get_output_embeddings(), base.config.get_text_config()
        states = (logits if head_input is None else head_input).flatten(0, 1)
        if not (self.optimizations.label_logits and self.optimizations.single_head_call):
            states = states.index_select(0, slots.to(states.device))

        def compute_logits(rows: Tensor) -> Tensor:
            if head_input is None:
                return rows.clone()
            raw_logits = (
                run_lm_head(head, self.optimizations.executor, rows) if self.optimizations.fused_lora else head(rows)
            )
            return introspection.postprocess_logits(raw_logits, config)

        return chunked_cross_entropy(
            states,
            targets,
            compute_logits if temperature == 1 else lambda rows: compute_logits(rows).float() / temperature,
            parameters=[] if head_input is None else [p for p in head.parameters() if p.requires_grad],
            smoothing=self.smoothing,
            chunk_rows=max(MIN_CHUNK_ROWS, max_logits_per_chunk(states.device) // logits.shape[-1]),
            kernels=self.optimizations.executor.kernels,
            in_fp16=introspection.compute_dtype(self.model, states.device) == torch.float16,
            **settings,
        )


def max_logits_per_chunk(device: torch.device) -> int:
    """Returns how many logits the chunked loss computes at once on this device."""
    return CPU_CHUNK_LOGITS if device.type == "cpu" else ACCELERATOR_CHUNK_LOGITS


def _scores_at(slots: Tensor, all_scores: Tensor) -> LabelLoss:
    scores = all_scores.flatten(0, 1).index_select(0, slots.to(all_scores.device)).float()
    return LabelLoss(scores.sum(), scores, scores.new_zeros(()))


def _row_boundaries(layout: Layout, device: torch.device) -> dict[str, Tensor]:
    """Returns where rows begin, under the names that transformers hands to fla's and causal-conv1d's kernels."""
    offsets = layout.query_offsets
    row_of_slot = torch.arange(len(offsets) - 1, dtype=torch.int32).repeat_interleave(offsets.diff())
    return {"cu_seq_lens_q": to_device(offsets, device), "seq_idx": to_device(row_of_slot.unsqueeze(0), device)}


def _select_positions(module: nn.Module, slots: Tensor) -> RemovableHandle:
    """Hooks a position-wise module so that its input is only the positions in `slots`."""

    def select(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return (inputs[0].flatten(0, 1).index_select(0, slots.to(inputs[0].device)).unsqueeze(0), *inputs[1:])

    return module.register_forward_pre_hook(select)


@contextmanager
def capture_head_input(head: nn.Module) -> Iterator[list[Tensor]]:
    """Captures the LM head's input, and gives the head an empty one instead."""
    captured: list[Tensor] = []

    def capture(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor]:
        captured.append(inputs[0])
        return (inputs[0][:, :0],)

    with head.register_forward_pre_hook(capture):
        yield captured


@contextmanager
def _compute_only_at(module: nn.Module, slots: Tensor) -> Iterator[None]:
    """Makes a position-wise module compute `slots` alone, and return zeros elsewhere."""
    shape = torch.Size()

    def record_shape(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        nonlocal shape
        shape = inputs[0].shape[:2]

    def scatter(_: nn.Module, inputs: Any, output: Tensor | tuple[Tensor, ...]) -> Any:
        if isinstance(output, tuple):  # gpt-oss adds its router's scores
            return scatter(module, inputs, output[0]), *output[1:]
        full_output = output.new_zeros(shape.numel(), output.shape[-1])
        return full_output.index_copy(0, slots.to(output.device), output[0]).unflatten(0, shape)

    with (
        module.register_forward_pre_hook(record_shape),
        _select_positions(module, slots),
        module.register_forward_hook(scatter),
    ):
        yield
