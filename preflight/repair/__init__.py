"""Splitting, merging and setting aside the cuts that do not fit."""
