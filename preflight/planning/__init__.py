"""Sampler envelopes, buckets, length limits and checks. Imports neither torch nor lhotse."""
