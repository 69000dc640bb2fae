"""The memory model as plain values. Imports neither torch nor lhotse."""
