"""A callback that plans a Lightning Trainer's loaders."""
