# Fine-tuning HuBERT with a new CTC head; give --dev, since evaluation is where it tends to fail:
#   preflight scan DATA --dev DEV --gpu 0 --config configs/hubert-large.yaml
model: hf:facebook/hubert-large-ll60k
effective_batch_size: 32
options:
  precision: fp16
  gradient_checkpointing: true
  freeze_feature_encoder: true
  vocabulary: 32
