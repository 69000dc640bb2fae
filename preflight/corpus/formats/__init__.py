"""A module for each input format: see ``sources.Format``. The first that recognises an input reads it."""

FORMATS = (
    "measured",
    "supervisions",
    "datasets",
    "cuts",
    "kaldi",
    "arrow",
    "audio_folder",
    "nemo",
    "fairseq",
    "common_voice",
    "table",
)
