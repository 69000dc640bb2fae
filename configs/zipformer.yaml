# icefall's LibriSpeech Zipformer in fp16 on four GPUs. Run from the root of an icefall checkout.
gpu: 0
model: icefall:egs/librispeech/ASR/zipformer
recipe_flags: --use-fp16 1 --world-size 4
