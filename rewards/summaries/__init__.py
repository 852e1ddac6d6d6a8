"""Rewards for summaries: against a gold summary, or by how much of the document they let a reader recover."""
