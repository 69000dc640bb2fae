"""Hugging Face transformers models, trained as the ``Trainer`` trains them."""
