"""Vision-language models: their families, processors, vision towers and projectors."""
