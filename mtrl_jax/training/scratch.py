"""A small new model, with a byte-level tokenizer trained on the task's own demonstrations."""

import json
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
from flax.traverse_util import flatten_dict, unflatten_dict
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from mtrl_jax.chat.replies.json_calls import Hermes
from mtrl_jax.model.config import read_config
from mtrl_jax.model.huggingface import named_tensors, save_params
from mtrl_jax.model.transformer import initial_weights
from mtrl_jax.training.conversation_files import Conversation

VOCABULARY = 1024
START, END = "<|im_start|>", "<|im_end|>"
TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
CONFIG = {
    # Qwen3's normalised queries and keys learn to copy an id in seconds; Llama's do not.
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "head_dim": 32,
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 416,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "max_position_embeddings": 16384,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000.0,
    "tie_word_embeddings": True,
    "bos_token_id": None,
    "eos_token_id": 1,
}
# The usual 0.02 suits wide models. This narrow one starts to attend much sooner with these.
INITIAL_GAINS = {"embed_tokens": 2, "q_norm": 2} | dict.fromkeys(
    ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"), 4
)


def create_model(folder: Path, conversations: Sequence[Conversation], seed: int) -> None:
    """Write an ordinary Hugging Face model folder, so that nothing else needs a special case."""
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.BPE())
    # Words keep their punctuation, so JSON is short; digits stand alone, so ids can be copied.
    words = pre_tokenizers.Split(Regex(r"\d|\s*[^\s\d]+|\s+"), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=[START, END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(_texts(conversations), trainer)

    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    saved = PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=END, chat_template=TEMPLATE
    )
    saved.save_pretrained(partial)
    (partial / "config.json").write_text(json.dumps(CONFIG, indent=1))
    config = read_config(CONFIG)
    weights = jax.jit(initial_weights, static_argnums=0)(config, jax.random.key(seed))
    params = flatten_dict(jax.device_get(weights["params"]))
    # Each head starts by repeating what it attends to, so it has only to learn where to look.
    params["layers", "o_proj", "weight"] = params["layers", "v_proj", "weight"].swapaxes(1, 2)
    gains = {path: max(INITIAL_GAINS.get(name, 1) for name in path) for path in params}
    scaled = unflatten_dict({path: params[path] * gains[path] for path in params})
    save_params(partial, config, named_tensors(config, scaled))
    partial.rename(folder)


def _texts(conversations: Sequence[Conversation]) -> Iterator[str]:
    for messages, tools in conversations:
        yield from (json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        for message in messages:
            text = Hermes().write(message["content"], message.get("tool_calls", ()))
            is_result = message["role"] == "tool"
            yield f"user\n<tool_response>\n{text}\n</tool_response>" if is_result else text
            yield message["role"]
