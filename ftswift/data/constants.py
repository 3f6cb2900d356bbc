"""Values that the data pipeline shares with the training loop."""

IGNORE_INDEX = -100
"""The label of a position that is not trained on, as in torch's cross-entropy."""
