"""Reading manifests into columns and findings. Imports neither torch nor lhotse."""
