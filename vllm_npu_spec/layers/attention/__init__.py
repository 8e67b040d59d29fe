"""Attention layers: grouped-query, latent and sparse."""
