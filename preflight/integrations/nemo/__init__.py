"""NeMo: a plan as the settings of its lhotse dataloader."""
