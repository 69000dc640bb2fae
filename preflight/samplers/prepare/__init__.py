"""``prepare``: planning a DataLoader from its own batches."""
