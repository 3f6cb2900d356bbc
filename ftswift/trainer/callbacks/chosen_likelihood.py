"""Warning when DPO widens its margins by making both answers less likely."""

import logging
from typing import Any

from transformers import TrainerCallback
from typing_extensions import override

logger = logging.getLogger(__name__)

TOLERATED_FALL = 0.2
"""A share of the reference's log-probability. Some fall is usual."""
LOGS_IN_A_ROW = 3


class ChosenLikelihoodWarning(TrainerCallback):
    """Warns once if the chosen answers stay well below their likelihood under the reference."""

    def __init__(self, beta: float) -> None:
        self._beta, self._streak = beta, 0

    @override
    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if "rewards/chosen" not in logs or self._streak == LOGS_IN_A_ROW:
            return
        now = logs["logps/chosen"]
        reference = now - logs["rewards/chosen"] / self._beta
        has_fallen = now < reference * (1 + TOLERATED_FALL) and logs["rewards/margins"] > 0
        self._streak = self._streak + 1 if has_fallen else 0
        if self._streak == LOGS_IN_A_ROW:
            logger.warning(
                "The margins grow, but the chosen answers' log-probability has fallen from %.1f to %.1f, so the model "
                "may drift from both answers. --rpo_alpha 0.1 or more holds them up.",
                *(reference, now),
            )
