"""Values that the data pipeline shares with the training loop."""

IGNORE_INDEX = -100
"""The label of a position that is not trained on, as in torch's cross-entropy."""
LABEL_WEIGHTS = "label_weights"
"""The column of an example whose labels do not all weigh 1: a `[weight, labels]` pair for each run of its labels."""
CHANNEL = "channel"
"""The column by which `--enable_channel_loss` groups rows. A row need not have it."""
