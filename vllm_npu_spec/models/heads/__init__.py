"""Draft heads: small models that read a target's hidden states."""
