# Fine-tuning wav2vec2 further with its own vocabulary, which is in upper case:
#   preflight scan DATA --dev DEV --gpu 0 --config configs/wav2vec2-base.yaml
model: hf:facebook/wav2vec2-base-960h
options:
  precision: fp16
  freeze_feature_encoder: true
