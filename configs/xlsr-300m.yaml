# Fine-tuning XLS-R with a new CTC head:
#   preflight scan DATA --dev DEV --gpu 0 --config configs/xlsr-300m.yaml
# The model has no tokenizer, so labels are characters. Set vocabulary to the size of yours, or give --tokenizer
# vocab.json and remove it. With bitsandbytes installed, add  optimizer: adamw_bnb_8bit  to the options.
model: hf:facebook/wav2vec2-xls-r-300m
effective_batch_size: 32
options:
  precision: fp16
  gradient_checkpointing: true
  freeze_feature_encoder: true
  vocabulary: 64
