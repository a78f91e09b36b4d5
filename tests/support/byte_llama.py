"""A random chat model whose tokens are <s>, </s> and the 256 bytes."""

import tokenizers
import transformers

from tests.support import decoders

TEMPLATE = """{{ bos_token }}
{%- for message in messages %}
  {% if message.role not in ("system", "user", "assistant") %}
    {{ raise_exception("Unknown role " + message.role) }}
  {% endif %}
{{ message.role[0] | tojson }}{% generation %}{{ message.content }}{% endgeneration %}
{{ eos_token }}
{%- endfor %}
{% if add_generation_prompt %}"a"{% endif %}"""


def user(text):
    return {"role": "user", "content": text}


def save(folder):
    ids = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    decoders.save("llama", folder, vocab_size=260, max_position_embeddings=400, **ids)
    pieces = ["<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({p: i for i, p in enumerate(pieces)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    ).save_pretrained(folder)
    return folder
