"""Parses the row formats (OpenAI, ShareGPT, Alpaca, ms-swift) into `Conversation`s."""
