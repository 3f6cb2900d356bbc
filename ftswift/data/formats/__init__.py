"""Row formats (OpenAI, ShareGPT, Alpaca, ms-swift), each read into a `Conversation`."""
