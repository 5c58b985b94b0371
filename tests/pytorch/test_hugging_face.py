"""A Hugging Face model with LoRA, with random weights so that nothing is downloaded."""

import numpy as np
import pytest
import torch
from modules import by_name, simulation, usual_round
from support import assert_close

import fedstate as fs

peft, transformers = map(pytest.importorskip, ("peft", "transformers"))


def test_only_the_adapters_are_trained_sent_and_saved(tmp_path):
    torch.manual_seed(0)
    drops = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    config = transformers.GPT2Config(vocab_size=5000, n_embd=64, n_layer=1, n_head=2, **drops)
    adapters = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
    module = peft.get_peft_model(transformers.GPT2LMHeadModel(config), adapters)
    tokens = np.random.default_rng(0).integers(5000, size=(2, 13, 7))
    raw = {i: ({"input_ids": rows[:, :-1]}, rows[:, 1:]) for i, rows in enumerate(tokens)}
    sim = simulation(module, raw)
    state, history = sim.run(first := sim.initialize(), 1, checkpoint_dir=tmp_path)

    def loss(outputs, labels):
        return torch.nn.functional.cross_entropy(outputs.logits.mT, labels)

    expected = usual_round(module, raw, loss)[0]
    assert_close(by_name(state.model), {name: expected[name] for name in state.model.names})
    assert state.model.trainable[1].any() and not first.model.trainable[1].any()
    assert history[0]["bytes_up"] == 2 * 4 * (2 * 64 + 192 * 2)
    assert fs.checkpoint.Manager(tmp_path).path(1).stat().st_size < 50_000
