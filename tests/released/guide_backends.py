"""The three backends of the released guide, snippet after snippet. Never edit them: users have copies."""

# ruff: noqa: B905, E402

import torch

from hwspec.workers import Capabilities, ModelWorker


class MyWorker(ModelWorker):
    # The default ops can do all of these.
    capabilities = Capabilities(prefix_sharing=True, swap=True, trees=True, hidden_states=True, prompt_embeds=True)

    @classmethod
    def unavailable_reason(cls, device_options):
        return None if torch.get_device_module("cpu").is_available() else "no device found; install its driver"

    def select_device(self):
        return torch.device("cpu")


from hwspec.workers import Ops


class MyOps(Ops):
    def activation(self, gate_up):
        gate, up = gate_up.chunk(2, dim=-1)
        return torch.sigmoid(gate).mul_(gate).mul_(up)  # your kernel goes here


class FastWorker(MyWorker):
    def make_ops(self):
        return MyOps(self.device, self.dtype)


import numpy as np
from transformers import AutoModelForCausalLM


class ForeignWorker(ModelWorker):
    def load_model(self):
        self.runtime = AutoModelForCausalLM.from_pretrained(self.config.model, dtype=self.dtype)

    def get_cache_block_size_bytes(self):
        return 8 * self.block_size

    def determine_num_available_blocks(self):
        return 4096, 0  # blocks to compute on, blocks to swap to

    def initialize_cache(self, num_gpu_blocks, num_cpu_blocks):
        self.check_cache(num_gpu_blocks, num_cpu_blocks)  # raises before anything changes
        self.blocks = np.zeros((num_gpu_blocks, self.block_size), np.int64)

    def forward(self, window):
        self.blocks.flat[window.cache_rows.numpy()] = window.token_ids.numpy()
        logits = []
        for table, length, width in zip(window.block_tables.numpy(), window.context_lens.tolist(), window.query_lens):
            context = torch.from_numpy(self.blocks[table].reshape(1, -1)[:, :length])
            logits.append(self.runtime(context).logits[0, -width:].float().numpy())
        return np.concatenate(logits)

    def shutdown(self):
        self.runtime = self.blocks = None
        super().shutdown()
