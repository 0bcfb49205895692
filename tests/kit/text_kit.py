"""Small untrained text models, in folders as transformers saves them."""

import torch
import transformers
from torch import nn

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "a", "port", "model", "is", "right", "wrong", "but"]
SIZES = {
    "vocab_size": len(WORDS), "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4,
    "intermediate_size": 48,
}  # fmt: skip
LINES = "the port is right\n\nthe model is a port but is wrong\n"


def tokenizer():
    return transformers.BertTokenizer(vocab={word: number for number, word in enumerate(WORDS)})


def saved(kind, folder="source", **config):
    kind = getattr(transformers, kind)
    torch.manual_seed(0)
    model = kind(kind.config_class(**SIZES | config))
    for name, tensor in model.named_parameters():
        nn.init.normal_(tensor, float(tensor.ndim == 1 and name.endswith("weight")), 0.15)
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return model.eval()


def padded(count, length):
    mask = (torch.arange(length) < length - 2 * torch.arange(count)[:, None]).long()
    ids = torch.randint(5, len(WORDS), (count, length), generator=torch.Generator().manual_seed(1))
    return {"input_ids": ids * mask, "attention_mask": mask, "token_type_ids": 0 * mask}
