"""Proposers, acceptance, and the choice of how many drafts to make."""
