"""The edges of a repair: how each kind of input becomes cuts, and how the cuts become that kind again."""
