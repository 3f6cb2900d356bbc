"""Generating answers, and plotting how a run went."""
