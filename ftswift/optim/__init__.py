"""Parameter groups, LoRA+ and GaLore."""
