"""icefall: recipes as workloads, the calls for train.py, and the files that a crash leaves."""
