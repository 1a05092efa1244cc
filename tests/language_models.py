"""Tiny random-weight Hugging Face models, and a LightningModule that trains them."""

import lightning as L
import peft
import torch
import transformers
from torch.utils.data import DataLoader

from qat_plugin import QATCallback
from tests.models import trainer

WORDS = 96


def llama(*, tied=True, width=32, words=WORDS, seed=0, cls=transformers.LlamaForCausalLM, **options):
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(
        vocab_size=words,
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=2,
        num_attention_heads=2,
        tie_word_embeddings=tied,
        initializer_range=0.2,
        pad_token_id=0,
        **options,
    )
    model = cls(config)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(0, 0.2)
    return model


def gpt2():
    torch.manual_seed(0)
    sizes = {"n_positions": 32, "n_embd": 32, "n_layer": 2, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=WORDS, **sizes))


def with_lora(model, targets=("q_proj", "down_proj"), **options):
    return peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=16, target_modules=targets, **options))


def tokens(rows=2, seed=0):
    return torch.randint(3, WORDS, (rows, 10), generator=torch.Generator().manual_seed(seed))


class Writer(L.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net, self.losses = net, []

    def training_step(self, batch, batch_idx):
        loss = self.net(input_ids=batch, labels=batch, use_cache=False).loss
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam([p for p in self.parameters() if p.requires_grad], lr=1e-2)


def fit(net, scheme, folder, steps=5, **options):
    """Train on one batch again and again. Returns the module and its callback."""
    module, qat = Writer(net), QATCallback(scheme, dirpath=folder / "quantized", **options)
    trainer(folder, qat, max_steps=steps).fit(module, DataLoader(tokens().repeat(steps, 1), 2))
    return module.eval(), qat


@torch.no_grad()
def logits(net, rows=2):
    return net.eval()(input_ids=tokens(rows, seed=1)).logits
