"""Importing this file does not import torch, which may be what is broken."""


class NotApplicable(Exception):
    """A trial or a probe can show nothing here. It neither passes nor fails."""
