"""Each drafter in plain torch and transformers, with no cache, under its published tensor names.

Calling one gives the logits of the next draft. `states` are transformers' hidden states of the
target for all `tokens` but the last: each layer's input, and then the normalized output.
"""

import math

import torch
import torch.nn.functional as F
from torch import nn
from transformers.models.llama import modeling_llama as llama
from transformers.models.qwen2 import modeling_qwen2 as qwen2


def causal(config, x, layer=0):
    """The arguments with which transformers' attention sees x [1, tokens, width] from its start."""
    config._attn_implementation = "eager"
    rotary = llama.LlamaRotaryEmbedding(config)(x, torch.arange(x.shape[1])[None])
    mask = torch.full((x.shape[1], x.shape[1]), -torch.inf).triu(1)
    if (getattr(config, "layer_types", None) or [None])[layer:][:1] == ["sliding_attention"]:
        mask += torch.full_like(mask, -torch.inf).tril(-config.sliding_window)
    return {"position_embeddings": rotary, "attention_mask": mask[None, None]}


def unroll(step, states, tokens, drafts):
    """Pair each state with the token after it. The last output is the state for the next draft."""
    ids = torch.tensor(tokens[1:] + drafts)
    for _ in range(len(drafts) + 1):
        states = torch.cat((states, step(states[None], ids[None, : len(states)])[0, -1:]))
    return states[-1]


def spread(logits, tokens, vocab):
    everything = torch.full((vocab,), -torch.inf)
    everything[tokens] = logits
    return everything


def rms(x):
    return x / (x.square().mean() + 1e-6).sqrt()


class SmallModel(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, target, states, tokens, drafts):
        ids = torch.tensor([tokens + drafts]).clamp(max=self.model.config.vocab_size - 1)
        positions = torch.arange(ids.shape[1])[None]
        if learned := getattr(self.model.config, "n_positions", None):
            positions = positions.clamp(max=learned - 1)
        mask, vocab = torch.ones_like(ids), target.config.vocab_size
        logits = self.model(ids, attention_mask=mask, position_ids=positions).logits[0, -1, :vocab]
        return spread(logits, range(len(logits)), vocab)


class Eagle(nn.Module):
    def __init__(self, config, bias):
        super().__init__()
        layer = qwen2.Qwen2DecoderLayer if config.model_type == "qwen2" else llama.LlamaDecoderLayer
        self.config = config
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.fc = nn.Linear(2 * config.hidden_size, config.hidden_size, bias)
        self.layers = nn.ModuleList(layer(config, i) for i in range(config.num_hidden_layers))
        self.layers[0].input_layernorm = nn.Identity()

    def step(self, states, ids):
        x = self.fc(torch.cat((self.embed_tokens(ids), states), dim=2))
        for index, layer in enumerate(self.layers):
            x = layer(x, **causal(self.config, x, index))
        return x

    def forward(self, target, states, tokens, drafts):
        logits = target.lm_head(unroll(self.step, states[-1], tokens, drafts))
        return logits * getattr(self.config, "logit_scale", 1)


class Eagle3(nn.Module):
    def __init__(self, config, taps, target_size, rows, norm_before_residual=False):
        super().__init__()
        size, vocab = config.hidden_size, config.vocab_size
        self.config, self.taps, self.norm_before_residual = config, taps, norm_before_residual
        self.embed_tokens = nn.Embedding(vocab, size)
        self.fc = nn.Linear(len(taps) * target_size, size, bias=False)
        self.midlayer = llama.LlamaDecoderLayer(config, 0)
        self.midlayer.hidden_norm = llama.LlamaRMSNorm(size, config.rms_norm_eps)
        attention = self.midlayer.self_attn
        for name in ("q_proj", "k_proj", "v_proj"):
            setattr(attention, name, nn.Linear(2 * size, getattr(attention, name).out_features, 0))
        self.norm = llama.LlamaRMSNorm(size, config.rms_norm_eps)
        self.lm_head = nn.Linear(size, rows, bias=False)
        common = torch.randperm(vocab)[:rows].sort().values
        self.register_buffer("d2t", common - torch.arange(rows))
        self.register_buffer("t2d", torch.isin(torch.arange(vocab), common))

    def step(self, states, ids):
        layer = self.midlayer
        normalized = layer.hidden_norm(states)
        both = torch.cat((layer.input_layernorm(self.embed_tokens(ids)), normalized), dim=2)
        x = normalized if self.norm_before_residual else states
        x = x + layer.self_attn(both, **causal(self.config, x))[0]
        return x + layer.mlp(layer.post_attention_layernorm(x))

    def forward(self, target, states, tokens, drafts):
        fused = self.fc(torch.cat([states[layer] for layer in self.taps], dim=1))
        logits = self.lm_head(self.norm(unroll(self.step, fused, tokens, drafts)))
        return spread(logits * getattr(self.config, "logit_scale", 1), self.t2d, len(self.t2d))


class MiMoLayer(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config, size = config, config.hidden_size
        for name in ("token", "hidden", "input", "post_attention", "final"):
            setattr(self, f"{name}_layernorm", qwen2.Qwen2RMSNorm(size, config.rms_norm_eps))
        self.input_proj = nn.Linear(2 * size, size, bias=False)
        self.self_attn = qwen2.Qwen2Attention(config, 0)
        self.mlp = qwen2.Qwen2MLP(config)

    def forward(self, target, states, tokens, drafts):
        def step(states, ids):
            embedded = self.token_layernorm(target.model.embed_tokens(ids))
            x = self.input_proj(torch.cat((self.hidden_layernorm(states), embedded), dim=2))
            x = x + self.self_attn(self.input_layernorm(x), **causal(self.config, x))[0]
            return self.final_layernorm(x + self.mlp(self.post_attention_layernorm(x)))

        return target.lm_head(unroll(step, states[-1], tokens, drafts))


class ResBlock(nn.Module):
    def __init__(self, size, bias):
        super().__init__()
        self.linear = nn.Linear(size, size, bias)

    def forward(self, x):
        return x + F.silu(self.linear(x))


class Medusa(nn.ModuleList):
    def __init__(self, size, vocab, heads, layers, bias=True):
        super().__init__(
            nn.Sequential(*(ResBlock(size, bias) for _ in range(layers)), nn.Linear(size, vocab, 0))
            for _ in range(heads)
        )
        self.token_map, self.scale = torch.arange(vocab), 1.0

    def forward(self, target, states, tokens, drafts):
        logits = self[len(drafts)](states[-1][-1]) * self.scale
        return spread(logits[self.token_map], self.token_map, len(logits))


class MLPSpeculator(nn.Module):
    def __init__(self, vocab_size, emb_dim, inner_dim, n_predict, tie_weights, scale_input):
        super().__init__()
        size, self.scale_input = inner_dim or emb_dim, scale_input

        def stages(make, count=n_predict):
            return nn.ModuleList(
                [make()] * count if tie_weights else [make() for _ in range(count)]
            )

        self.emb = stages(lambda: nn.Embedding(vocab_size, size))
        self.proj = nn.ModuleList([nn.Linear(emb_dim, size, bias=False)])
        self.proj += stages(lambda: nn.Linear(size, size, bias=False), n_predict - 1)
        self.ln = stages(lambda: nn.LayerNorm(size))  # only for its weight and bias
        self.head = stages(lambda: nn.Linear(size, vocab_size, bias=False))

    def forward(self, target, states, tokens, drafts):
        x = rms(states[-1][-1]) / math.sqrt(2) if self.scale_input else states[-1][-1]
        state_weight = 0.5 ** (0.5 / len(self.emb))
        for i, token in enumerate([tokens[-1], *drafts]):
            z = self.emb[i].weight[token]
            x = self.proj[i](x) * state_weight + z * math.sqrt((1 - state_weight**2) * len(z) / 2)
            x = F.gelu(rms(x) * self.ln[i].weight + self.ln[i].bias)
        return self.head[len(drafts)](x)
