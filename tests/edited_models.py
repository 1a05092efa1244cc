"""Edits by hand that leave a decoder's config behind."""

import torch
from torch import nn


def keep(layer, rows=None, columns=None):
    layer.weight = nn.Parameter(layer.weight[:rows, :columns].clone())
    layer.out_features, layer.in_features = layer.weight.shape


def drop_a_layer(net):
    del net.model.layers[1]


def narrow_the_mlps(net, layers=slice(None)):
    for layer in net.model.layers[layers]:
        half = layer.mlp.up_proj.out_features // 2
        keep(layer.mlp.gate_proj, half)
        keep(layer.mlp.up_proj, half)
        keep(layer.mlp.down_proj, None, half)


def halve_the_heads(net):
    for attention in (layer.self_attn for layer in net.model.layers):
        for projection in (attention.q_proj, attention.k_proj, attention.v_proj):
            keep(projection, projection.out_features // 2)
        keep(attention.o_proj, None, attention.o_proj.in_features // 2)


def grow_the_vocabulary(net):
    words = net.config.vocab_size
    net.resize_token_embeddings(words + 32, mean_resizing=False)
    net.config.vocab_size = words


def untie_the_head(net):
    net.lm_head.weight = nn.Parameter(0.1 * torch.randn_like(net.lm_head.weight))


def run_fewer_layers(net):
    net.config.num_hidden_layers -= 1
    net.config.layer_types.pop()


def use_torchs_own_modules(net):
    net.model.layers[0].mlp.act_fn = nn.SiLU()
    weight = net.model.norm.weight
    net.model.norm = nn.RMSNorm(len(weight), net.config.rms_norm_eps)
    net.model.norm.weight = weight


def shrink_in_every_way(net):
    for edit in (drop_a_layer, narrow_the_mlps, halve_the_heads):
        edit(net)


EDITS = {
    it.__name__: it
    for it in (
        shrink_in_every_way,
        grow_the_vocabulary,
        untie_the_head,
        run_fewer_layers,
        use_torchs_own_modules,
    )
}
