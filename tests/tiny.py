"""Tiny random checkpoints, and plain `transformers` as the reference for their log-probs."""

import os
import string

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SPECIAL = ["<|end|>", "<|user|>", "<|assistant|>", "<|system|>"]
END = 0
# Where engines and runs of one rank go. Set it to cuda to try the tests that use it on a GPU.
DEVICE = os.environ.get("HOTBUNK_TEST_DEVICE", "cpu")
TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def make_tokenizer():
    """Four special tokens, one token for each byte, and a few of two letters. Pad is the end token."""
    merges = [(a, b) for a in "ab" for b in string.ascii_lowercase[:4]]
    tokens = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), *(a + b for a, b in merges)]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(SPECIAL)
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=SPECIAL[END], pad_token=SPECIAL[END], chat_template=TEMPLATE
    )


def make_model(folder, family="llama", seed=0, **changes):
    """Save a checkpoint in `folder`. Its head has a few rows that no token stands for."""
    fields = {
        "vocab_size": 272,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 4096,
        "initializer_range": 0.2,
        "tie_word_embeddings": family == "llama",
        "bos_token_id": None,
        "eos_token_id": END,
        "pad_token_id": END,
    }
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **fields | changes))
    roughen(model).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def roughen(model):
    for name, parameter in model.named_parameters():
        if "bias" in name or "norm" in name or "ln_" in name:  # Constant starting values would hide mix-ups.
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def load_plain(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def plain_distributions(model, prompt_ids, response_ids, temperature=1.0):
    """[response tokens, vocabulary] log-probs, each row the distribution that its token was drawn from."""
    logits = model(torch.tensor([[*prompt_ids, *response_ids]])).logits[0, len(prompt_ids) - 1 : -1]
    return (logits.float() / temperature).log_softmax(dim=1)


def plain_log_probs(model, prompt_ids, response_ids, temperature=1.0):
    distributions = plain_distributions(model, prompt_ids, response_ids, temperature)
    return distributions.gather(1, torch.tensor(response_ids)[:, None])[:, 0]
