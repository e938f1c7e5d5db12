"""Random EAGLE heads in the published layouts, and what they should compute, in plain torch with no cache.

Nothing here comes from hwspec, so that it can judge hwspec's heads and their alignment.
"""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch.nn.functional import linear, silu
from transformers import PreTrainedModel

from tests import tiny

LAYOUTS = {"authors": "LlamaForCausalLM", "specforge": "LlamaForCausalLMEagle3", "speculators": "Eagle3DraftModel"}
FLAGS = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
_RENAMED = {
    ("eagle3", "authors"): {"layers.0.": "midlayer."},
    ("eagle3", "specforge"): {"layers.0.": "midlayer."},
    ("eagle", "speculators"): {"layers.0.": "transformer.", "fc.": "fusion_fc."},
}
_SHAPE = ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")


@dataclass
class ReferenceHead:
    folder: str
    target: PreTrainedModel
    method: str
    layout: str
    config: dict  # flat, whatever the layout
    weights: dict  # with `layers.0.`, whatever the layout
    state_layers: tuple  # the target layers whose inputs it reads; none for EAGLE-1

    @torch.no_grad()
    def logits(
        self,
        token_ids,
        drafted=(),
        *,
        shift=True,
        embeds=None,
        embeds_mask=None,
        kv_sharing_mapping=None,
        num_prompt_tokens=None,
    ):
        """[1 + len(drafted), target vocabulary]: for the token after `token_ids`, then after each drafted token.

        `embeds` has a row for each entry of `embeds_mask`, which covers the prompt. With `kv_sharing_mapping`
        ({own layer: target layer}; never shifted) the first `num_prompt_tokens` keys and values are the target's.
        """
        states, cache = self.target_states(token_ids[:-1], embeds, embeds_mask)
        table = self.weights.get("embed_tokens.weight", self.target.model.embed_tokens.weight)
        fits = table.shape[1] == self.target.config.hidden_size
        embedded = _embed(table, [*token_ids, *drafted], embeds if fits else None, embeds_mask)
        if shift and not kv_sharing_mapping:
            embedded = embedded[1:]
        else:
            states = torch.cat((torch.zeros_like(states[:1]), states))
        shared = {
            own: (cache[other].keys[0, :, :num_prompt_tokens], cache[other].values[0, :, :num_prompt_tokens])
            for own, other in (kv_sharing_mapping or {}).items()
        }
        hidden = self._fuse(states) if self.method == "eagle3" else states
        for _ in range(1 + len(drafted)):
            hidden = torch.cat((hidden, self._layers(embedded[: len(hidden)], hidden, shared)[-1:]))
        return self._project(hidden[len(states) :])

    @torch.no_grad()
    def target_states(self, token_ids, embeds=None, embeds_mask=None):
        """What the head reads of each token, [len(token_ids), width], and the target's cache layers."""
        inputs = _embed(self.target.model.embed_tokens.weight, token_ids, embeds, embeds_mask)
        output = self.target.model(inputs_embeds=inputs[None], output_hidden_states=True, use_cache=True)
        chosen = [output.hidden_states[index] for index in self.state_layers] or [output.last_hidden_state]
        return torch.cat(chosen, dim=-1)[0], output.past_key_values.layers

    def save(self):
        """Write `config` and `weights` to `folder`, again if a test has changed them."""
        folder, config, weights = Path(self.folder), dict(self.config), self.weights
        folder.mkdir(parents=True, exist_ok=True)
        if self.layout == "speculators":
            outer = ("draft_vocab_size", "target_hidden_size", "eagle_aux_hidden_state_layer_ids", *FLAGS)
            config = {key: config.pop(key) for key in outer if key in config} | {"transformer_layer_config": config}
            config["speculators_model_type"] = self.method
        for old, new in _RENAMED.get((self.method, self.layout), {}).items():
            weights = {name.replace(old, new): tensor for name, tensor in weights.items()}
        architecture = LAYOUTS[self.layout].replace("Eagle3", self.method.title())
        (folder / "config.json").write_text(json.dumps({"architectures": [architecture]} | config))
        if self.layout == "authors":
            torch.save(weights, folder / "pytorch_model.bin")
        else:
            save_file(weights, folder / "model.safetensors")
        return self

    def _linear(self, x, name):
        return linear(x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def _norm(self, x, name):
        scale = (x.square().mean(dim=-1, keepdim=True) + self.config["rms_norm_eps"]).rsqrt()
        return x * scale * self.weights[f"{name}.weight"]

    def _fuse(self, states):
        if self.config.get("norm_before_fc"):
            states = self._norm(states, "input_norm")
        if self.config.get("fc_norm"):
            parts = states.chunk(len(self.state_layers), dim=1)
            states = torch.cat([self._norm(part, f"fc_norm.{index}") for index, part in enumerate(parts)], dim=1)
        return self._linear(states, "fc")

    def _layers(self, embedded, hidden, shared):
        for index in range(self.config["num_hidden_layers"]):
            layer = f"layers.{index}"
            if index:
                read = self._norm(hidden, f"{layer}.input_layernorm")
            elif self.method == "eagle":
                read = hidden = self._linear(torch.cat((embedded, hidden), dim=1), "fc")
            else:
                normed = self._norm(hidden, f"{layer}.hidden_norm")
                read = torch.cat((self._norm(embedded, f"{layer}.input_layernorm"), normed), dim=1)
                hidden = normed if self.config.get("norm_before_residual") else hidden
            hidden = hidden + self._attend(read, f"{layer}.self_attn", shared.get(index))
            read = self._norm(hidden, f"{layer}.post_attention_layernorm")
            gated = silu(self._linear(read, f"{layer}.mlp.gate_proj")) * self._linear(read, f"{layer}.mlp.up_proj")
            hidden = hidden + self._linear(gated, f"{layer}.mlp.down_proj")
        return self._norm(hidden, "norm") if self.config.get("norm_output") else hidden

    def _attend(self, x, prefix, shared):
        """Row i is at position i."""
        size, positions = self.config["head_dim"], torch.arange(len(x))
        q, k, v = (self._linear(x, f"{prefix}.{name}_proj").view(len(x), -1, size).transpose(0, 1) for name in "qkv")
        if f"{prefix}.q_norm.weight" in self.weights:
            q, k = self._norm(q, f"{prefix}.q_norm"), self._norm(k, f"{prefix}.k_norm")
        angles = positions[:, None] * self.config.get("rope_theta", 10000) ** (-torch.arange(0, size, 2) / size)
        turned = (torch.complex(*part.chunk(2, dim=-1)) * torch.exp(1j * angles) for part in (q, k))
        q, k = (torch.cat((part.real, part.imag), dim=-1) for part in turned)
        if shared:
            k, v = (torch.cat((given, own[:, given.shape[1] :]), 1) for given, own in zip(shared, (k, v), strict=True))
        k, v = (part.repeat_interleave(len(q) // len(k), dim=0) for part in (k, v))
        distance = positions[:, None] - positions
        unseen = (distance < 0) | (distance >= (self.config.get("sliding_window") or len(x)))
        attended = (q @ k.mT / size**0.5).masked_fill(unseen, -torch.inf).softmax(dim=-1) @ v
        return self._linear(attended.transpose(0, 1).flatten(1), f"{prefix}.o_proj")

    def _project(self, hidden):
        if self.method == "eagle3" and not self.config.get("norm_output"):
            hidden = self._norm(hidden, "norm")
        borrowed = self.target.lm_head.weight[self.weights.get("t2d", slice(None))]
        own = linear(hidden, self.weights.get("lm_head.weight", borrowed))
        logits = torch.full((len(own), self.target.config.vocab_size), -torch.inf)
        logits[:, torch.arange(own.shape[1]) + self.weights.get("d2t", 0)] = own
        return logits


def make_head(
    folder,
    target_model,
    method="eagle3",
    layout=None,
    seed=0,
    draft_vocab_size=None,
    num_layers=1,
    own_embedding=False,
    state_layers=None,
    biased=(),
    head_norms=False,
    **settings,
):
    """Write a random head for a transformers model. Every weight matters, so that any misalignment shows.

    `layout` is one of LAYOUTS; by default the authors' for EAGLE-1, and SpecForge's for EAGLE-3. `state_layers` are
    recorded in the config only if given. `biased` names the layers' matrices that get a bias, such as "q_proj".
    `settings` go into the config: FLAGS, `bias=False` for EAGLE-1's `fc`, `rope_theta`, another `hidden_size`.
    """
    target, generator = target_model.config, torch.Generator().manual_seed(seed)
    config = {key: getattr(target, key) for key in _SHAPE} | {"model_type": "llama", "num_hidden_layers": num_layers}
    config |= {"head_dim": target_model.model.layers[0].self_attn.head_dim, "rms_norm_eps": 1e-5} | settings
    hidden, wide, size = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    q_width, kv_width = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    weights = {}

    def matrix(name, outputs, inputs, gain=1.0):
        weights[f"{name}.weight"] = torch.randn(outputs, inputs, generator=generator) * gain / inputs**0.5
        if name.rpartition(".")[2] in biased or (name == "fc" and method == "eagle" and config.get("bias", True)):
            weights[f"{name}.bias"] = 0.3 * torch.randn(outputs, generator=generator)

    def norm(name, width=hidden):
        weights[f"{name}.weight"] = 1 + 0.2 * torch.randn(width, generator=generator)

    for index in range(num_layers):
        layer, inputs = f"layers.{index}", hidden * (2 if method == "eagle3" and not index else 1)
        for name, outputs in (("q", q_width), ("k", kv_width), ("v", kv_width)):
            matrix(f"{layer}.self_attn.{name}_proj", outputs, inputs, 1.3)
            if head_norms and name != "v":
                norm(f"{layer}.self_attn.{name}_norm", size)
        matrix(f"{layer}.self_attn.o_proj", hidden, q_width, 2)
        matrix(f"{layer}.mlp.gate_proj", wide, hidden)
        matrix(f"{layer}.mlp.up_proj", wide, hidden)
        matrix(f"{layer}.mlp.down_proj", hidden, wide)
        norm(f"{layer}.post_attention_layernorm")
        if index or method == "eagle3":
            norm(f"{layer}.input_layernorm")
    if own_embedding or hidden != target.hidden_size:
        matrix("embed_tokens", target.vocab_size, hidden, hidden**0.5)
    if method == "eagle":
        matrix("fc", hidden, 2 * hidden)
        return ReferenceHead(str(folder), target_model, method, layout or "authors", config, weights, ()).save()

    if state_layers:
        config["eagle_aux_hidden_state_layer_ids"] = list(state_layers)
    depth = target.num_hidden_layers
    state_layers = tuple(state_layers or ((2, depth // 2, depth - 3) if depth >= 7 else (0, depth // 2, depth - 1)))
    matrix("fc", hidden, len(state_layers) * target.hidden_size, 0.3)
    norm("layers.0.hidden_norm")
    norm("norm")
    if config.get("norm_before_fc"):
        norm("input_norm", len(state_layers) * target.hidden_size)
    for index in range(len(state_layers) if config.get("fc_norm") else 0):
        norm(f"fc_norm.{index}", target.hidden_size)
    if hidden != target.hidden_size:
        config["target_hidden_size"] = target.hidden_size
    config["draft_vocab_size"] = draft_vocab_size or target.vocab_size
    matrix("lm_head", config["draft_vocab_size"], hidden, 2)
    if draft_vocab_size:
        token_ids = torch.randperm(target.vocab_size, generator=generator)[:draft_vocab_size].sort().values
        weights["d2t"] = token_ids - torch.arange(draft_vocab_size)
        weights["t2d"] = torch.isin(torch.arange(target.vocab_size), token_ids)
    return ReferenceHead(str(folder), target_model, method, layout or "specforge", config, weights, state_layers).save()


@torch.no_grad()
def make_good_head(folder, method="eagle3"):
    """(the folder of a four-layer target with a tokenizer, a head for it whose drafts are right about half the time).

    By construction. The target's layers are turned down until the last token mostly decides the next one. The head
    passes that token's embedding to the target's output matrix: EAGLE-1 through `fc`, and EAGLE-3 through attention
    in which each row matches itself best. Its other weights stay random, and small. With KV sharing it works too.
    """
    target = tiny.make_model(num_hidden_layers=4)
    hidden, used = 64, 32  # the two KV heads can carry half of the width
    target.model.embed_tokens.weight.mul_(7)[:, used:] = 0
    for layer in target.model.layers:
        layer.self_attn.o_proj.weight *= 0.06
        layer.mlp.down_proj.weight *= 0.02
    head = make_head(Path(folder) / "head", target, method, draft_vocab_size=250 if method == "eagle3" else None)
    weights, attention = head.weights, "layers.0.self_attn"
    for name in ("fc", f"{attention}.o_proj", "layers.0.mlp.down_proj"):
        weights[f"{name}.weight"] *= 0.05
    if method == "eagle":
        weights["fc.bias"] *= 0.05
        weights["fc.weight"][:, :hidden] += torch.diag(target.model.norm.weight)
    else:
        carried = torch.eye(used, 2 * hidden)
        per_query_head = carried.view(2, -1, 2 * hidden).repeat_interleave(2, dim=0).flatten(0, 1)
        replacing = carried - carried.roll(hidden, dims=1)  # the residual still holds the level before's token
        for name, matrix in (("q", 2 * per_query_head), ("k", 2 * carried), ("v", replacing)):
            weights[f"{attention}.{name}_proj.weight"].mul_(0.05).add_(matrix)
        weights[f"{attention}.o_proj.weight"] += per_query_head[:, :hidden].T / 2
        weights["fc.weight"][:used] = 0
        weights["layers.0.input_layernorm.weight"].fill_(1)
        weights["layers.0.hidden_norm.weight"].fill_(1)
        weights["norm.weight"].copy_(target.model.norm.weight)
        weights["lm_head.weight"] = target.lm_head.weight[weights["t2d"]]
    return tiny.save(Path(folder) / "target", target), head.save()


def _embed(table, token_ids, embeds, mask):
    embedded = table[list(token_ids)]
    if embeds is not None:
        mask = torch.ones(len(embeds), dtype=torch.bool) if mask is None else torch.as_tensor(mask)
        rows = mask[: len(embedded)].nonzero()[:, 0]
        embedded[rows] = embeds[rows].float()
    return embedded
