"""Serving a plan: its lhotse sampler and its batch sampler."""
