# Fine-tuning Whisper with the Seq2SeqTrainer:
#   preflight scan DATA --dev DEV --gpu 0 --config configs/whisper-small.yaml
model: hf:openai/whisper-small
effective_batch_size: 16
options:
  precision: fp16
  gradient_checkpointing: true
  beams: 1
