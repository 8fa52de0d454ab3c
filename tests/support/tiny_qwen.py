"""A Qwen2-VL of a few thousand weights, with its processor, in the folder of a Hub model."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

NAME = "Qwen/Qwen2-VL-2B-Instruct"
MARKS = "vision_start", "vision_end", "image_pad", "video_pad"
# ChatML as Qwen2-VL spells it, with its system turn, and no mark on the assistant's text.
TEMPLATE = """\
{%- set system = {"role": "system", "content": "You are a helpful assistant."} %}
{%- for turn in ([] if messages and messages[0].role == "system" else [system]) + messages %}
  {{- "<|im_start|>" + turn.role + "\\n" }}
  {%- for part in ([{"text": turn.content}] if turn.content is string else turn.content) %}
    {{- "<|vision_start|><|image_pad|><|vision_end|>" if part.type == "image" else part.text }}
  {%- endfor %}
  {{- "<|im_end|>\\n" }}
{%- endfor %}
{{- "<|im_start|>assistant\\n" if add_generation_prompt }}"""


def write_model(folder):
    special = [f"<|{name}|>" for name in ("endoftext", "im_start", "im_end", *MARKS)]
    pairs = Tokenizer(models.BPE())
    pairs.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    pairs.decoder = decoders.ByteLevel()
    words = "system user assistant You are a helpful assistant. What is in this photo of a bird cat"
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    options = {"special_tokens": special, "initial_alphabet": alphabet, "show_progress": False}
    pairs.train_from_iterator([words], trainers.BpeTrainer(vocab_size=320, **options))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=pairs, eos_token="<|im_end|>", pad_token="<|endoftext|>"
    )
    images = transformers.Qwen2VLImageProcessor(min_pixels=28**2, max_pixels=112**2)
    videos = transformers.Qwen2VLVideoProcessor()
    transformers.Qwen2VLProcessor(images, tokenizer, videos, TEMPLATE).save_pretrained(folder)

    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    text = {"vocab_size": 320, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "rope_parameters": rope}
    text |= {"initializer_range": 0.5, "bos_token_id": 0, "eos_token_id": 2}
    vision = {"depth": 1, "embed_dim": 8, "hidden_size": 16, "num_heads": 1}
    ids = {f"{name.removesuffix('_pad')}_token_id": 3 + at for at, name in enumerate(MARKS)}
    config = transformers.Qwen2VLConfig(text_config=text, vision_config=vision, **ids)
    torch.manual_seed(0)
    transformers.Qwen2VLForConditionalGeneration(config).save_pretrained(folder)
