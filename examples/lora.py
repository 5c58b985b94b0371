"""Fine-tunes DistilGPT-2 with LoRA on Shakespeare's speakers, one a client.

Only the adapters are trained, sent and saved each round. It needs `transformers` and `peft`, and
downloads the model from Hugging Face. Run it again with more rounds, and it goes on.
"""

import collections
import pathlib

import numpy as np
import peft
import torch
import transformers
from absl import app, flags

import fedstate as fs

_TEXT = flags.DEFINE_string("text", None, "tinyshakespeare.txt.", required=True)
_ROUNDS = flags.DEFINE_integer("rounds", 20, "The round to reach.")
_FOLDER = flags.DEFINE_string("folder", "lora_run", "For checkpoints.")
_MODEL, _LENGTH, _SPEAKERS = "distilbert/distilgpt2", 32, 20


def speakers(text: str) -> fs.FederatedData:
    """Each row is some tokens of one speaker, and its labels are the tokens that follow them."""
    speeches, clients = collections.defaultdict(list), {}
    for speech in text.split("\n\n"):
        speaker, _, lines = speech.partition(":\n")
        speeches[speaker].append(lines)
    tokenizer = transformers.AutoTokenizer.from_pretrained(_MODEL)
    for speaker in sorted(speeches, key=lambda name: -len(speeches[name]))[:_SPEAKERS]:
        tokens = np.array(tokenizer("\n".join(speeches[speaker]), verbose=False).input_ids)
        rows = np.lib.stride_tricks.sliding_window_view(tokens, _LENGTH + 1)[::_LENGTH]
        clients[speaker] = {"input_ids": rows[:, :-1]}, rows[:, 1:]
    return fs.FederatedData.from_clients(clients)


def main(_: list[str]) -> None:
    train, test = speakers(pathlib.Path(_TEXT.value).read_text(encoding="utf-8")).split(0.01)
    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(_MODEL, use_cache=False)
    adapters = peft.LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True)
    sim = fs.Simulation(
        peft.get_peft_model(base, adapters),
        torch.nn.CrossEntropyLoss(),
        train,
        client=fs.Client(fs.optimizers.adam(0.003), batch_size=4, max_steps=3),
        clients_per_round=4,
    )
    print(f"loss before: {sim.evaluate(first := sim.initialize(), test)['loss']:.3f}")
    state, history = sim.run(first, _ROUNDS.value, checkpoint_dir=_FOLDER.value)
    print(f"loss after: {sim.evaluate(state, test)['loss']:.3f}")
    size = fs.checkpoint.Manager(_FOLDER.value).path(state.round_num).stat().st_size
    print(f"a round sends {history[-1]['bytes_up'] / 1e6:.1f} MB and saves {size / 1e6:.1f} MB")


if __name__ == "__main__":
    app.run(main)
