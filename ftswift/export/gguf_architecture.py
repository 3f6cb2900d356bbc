"""Which models convert to GGUF, and their hyperparameters as llama.cpp reads them."""

import logging
import math
from typing import Any

import gguf
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ftswift.export.gguf_tools import USE_CONVERTER
from ftswift.utils.errors import InputError

logger = logging.getLogger(__name__)

FAMILIES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "qwen3_moe": gguf.MODEL_ARCH.QWEN3MOE,
    "gemma3_text": gguf.MODEL_ARCH.GEMMA3,
}
WITH_VISION = ("gemma3", "mistral3")
"""Vision-language models whose language model is converted alone."""
YARN_DEFAULTS = {"beta_fast": 32.0, "beta_slow": 1.0}


class GgufArchitecture:
    """A model's architecture in llama.cpp's terms. The constructor refuses one that it would compute otherwise."""

    def __init__(self, model_config: Any) -> None:
        self.has_vision = model_config.model_type in WITH_VISION
        self.config = config = model_config.get_text_config() if self.has_vision else model_config
        if config.model_type not in FAMILIES:
            raise InputError(
                f"--to_gguf converts {', '.join(FAMILIES)} models, and this is {config.model_type}. {USE_CONVERTER}"
            )
        self.family = FAMILIES[config.model_type]
        self.is_gemma = self.family == gguf.MODEL_ARCH.GEMMA3
        self.rope = config.rope_parameters["full_attention"] if self.is_gemma else config.rope_parameters
        self.head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        if feature := next((name for name, present in self._unsupported().items() if present), None):
            raise InputError(f"--to_gguf cannot express {feature}. Export without it.")

    def write(self, writer: Any) -> None:
        """Adds the hyperparameters to a GGUF file, and warns of what llama.cpp will not do as transformers does."""
        config = self.config
        if self.has_vision:
            logger.warning("The GGUF file holds the language model alone, and takes no images.")
        writer.add_context_length(self._context_length())
        writer.add_block_count(config.num_hidden_layers)
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_key_length(self.head_size)
        writer.add_value_length(self.head_size)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        self._write_rope(writer)
        if self.family == gguf.MODEL_ARCH.QWEN3MOE:
            writer.add_expert_count(config.num_experts)
            writer.add_expert_used_count(config.num_experts_per_tok)
            writer.add_expert_feed_forward_length(config.moe_intermediate_size)
        if self.is_gemma and config.final_logit_softcapping and not self.has_vision:  # whose class caps no logits
            writer.add_final_logit_softcapping(config.final_logit_softcapping)
        if self.is_gemma and "sliding_attention" in config.layer_types:
            writer.add_sliding_window(config.sliding_window)
            writer.add_sliding_window_pattern(self._window_period())
            writer.add_rope_freq_base_swa(float(config.rope_parameters["sliding_attention"]["rope_theta"]))

    def _unsupported(self) -> dict[str, Any]:
        config, scaling = self.config, self.rope.get("rope_type")
        scalings = ["default", "linear", *["yarn"] * (not self.is_gemma)]
        scalings += ["llama3"] * (self.family == gguf.MODEL_ARCH.LLAMA)
        activation = config.hidden_activation if self.is_gemma else config.hidden_act
        found = {
            f"{scaling} position scaling": scaling not in scalings,
            "this head size": self.family == gguf.MODEL_ARCH.QWEN2
            and self.head_size * config.num_attention_heads != config.hidden_size,
            "YaRN without truncation": not self.rope.get("truncate", True),
            f"the activation {activation}": activation != ("gelu_pytorch_tanh" if self.is_gemma else "silu"),
        }
        if self.is_gemma:
            has_full_attention = [kind == "full_attention" for kind in config.layer_types]
            period = self._window_period()
            return found | {
                "this order of sliding-window layers": has_full_attention
                != [(layer + 1) % period == 0 for layer in range(config.num_hidden_layers)],
                "position scaling in sliding-window layers": "sliding_attention" in config.layer_types
                and config.rope_parameters["sliding_attention"]["rope_type"] != "default",
                "bidirectional attention": config.use_bidirectional_attention,
                "attention biases": config.attention_bias,
            }
        if self.family == gguf.MODEL_ARCH.QWEN3MOE:
            return found | {
                "expert weights that are not normalized": not config.norm_topk_prob,
                "layers without experts": config.mlp_only_layers or config.decoder_sparse_step != 1,
                "sliding-window layers": config.sliding_window,
            }
        return found | {"sliding-window layers": "sliding_attention" in (getattr(config, "layer_types", None) or ())}

    def _window_period(self) -> int:
        """Returns n, where every n-th layer has full attention."""
        return [*self.config.layer_types, "full_attention"].index("full_attention") + 1

    def _context_length(self) -> int:
        config = self.config
        window = config.sliding_window if config.model_type == "mistral" else None
        if window is None or window >= config.max_position_embeddings:
            return config.max_position_embeddings
        logger.warning("llama.cpp has no sliding window for Mistral, so the GGUF file's context is %d tokens.", window)
        return window

    def _write_rope(self, writer: Any) -> None:
        rope = self.rope
        writer.add_rope_dimension_count(self.head_size)
        writer.add_rope_freq_base(float(rope["rope_theta"]))
        if rope["rope_type"] not in ("linear", "yarn"):
            return
        factor = float(rope["factor"] or self.config.max_position_embeddings / rope["original_max_position_embeddings"])
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(factor)
        if rope["rope_type"] == "linear":
            return
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
        # llama.cpp multiplies this by the paper's attention factor, which transformers' replaces.
        _, attention_factor = ROPE_INIT_FUNCTIONS["yarn"](self.config)
        writer.add_rope_scaling_attn_factors(attention_factor / (1 + 0.1 * math.log(max(factor, 1))))
        betas = {name: float(rope.get(name) or default) for name, default in YARN_DEFAULTS.items()}
        writer.add_rope_scaling_yarn_beta_fast(betas["beta_fast"])
        writer.add_rope_scaling_yarn_beta_slow(betas["beta_slow"])
        if betas != YARN_DEFAULTS:
            logger.warning(
                "llama.cpp does not read YaRN's betas from this kind of file. Run it with --yarn-beta-fast %g "
                "--yarn-beta-slow %g.",
                *betas.values(),
            )
