"""A small Qwen2-Audio with random weights, its real processor, and a collator as fine-tuning scripts have."""

import soundfile
import tokenizers
import transformers

WINDOW_SECONDS = 15  # half of the real model's, which makes features and attention much quicker
SPECIAL = ["<pad>", "<end>", "<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>"]
PROMPT = "You are a careful typist. Write down what is said. <|audio_bos|><|AUDIO|><|audio_eos|> Transcript: "


def processor_for(texts, pieces):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=pieces, special_tokens=SPECIAL, show_progress=False)
    backend.train_from_iterator([PROMPT, *texts], trainer)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="<end>")
    extractor = transformers.WhisperFeatureExtractor(feature_size=128, chunk_length=WINDOW_SECONDS)
    return transformers.Qwen2AudioProcessor(extractor, tokenizer)


def build_model(vocabulary, audio_width, audio_layers, width, layers):
    audio = {"d_model": audio_width, "encoder_layers": audio_layers, "encoder_ffn_dim": 4 * audio_width}
    audio |= {"encoder_attention_heads": max(audio_width // 64, 1), "max_source_positions": 50 * WINDOW_SECONDS}
    text = {"model_type": "qwen2", "vocab_size": vocabulary, "hidden_size": width, "intermediate_size": 4 * width}
    heads = max(width // 64, 1)
    text |= {"num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": heads}
    text |= {"pad_token_id": 0, "eos_token_id": 1}
    config = transformers.Qwen2AudioConfig(audio_config=audio, text_config=text, audio_token_index=2)
    return transformers.Qwen2AudioForConditionalGeneration(config)


class Collator:
    """Reads the files, puts a prompt before each transcript, and pads to a multiple."""

    def __init__(self, processor, multiple):
        self.processor, self.multiple, self.served = processor, multiple, []

    def __call__(self, rows):
        self.served.append([row["path"] for row in rows])
        batch = self.processor(
            text=[f"{PROMPT}{row['text']}<end>" for row in rows],
            audio=[soundfile.read(row["path"], dtype="float32")[0] for row in rows],
            sampling_rate=16_000,
            padding=True,
            pad_to_multiple_of=self.multiple,
            return_tensors="pt",
        )
        batch["labels"] = batch["input_ids"].masked_fill(batch["input_ids"].eq(0) | batch["input_ids"].eq(2), -100)
        return batch
