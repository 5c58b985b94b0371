"""Next-character prediction with an LSTM, with a client for each of Shakespeare's speakers."""

import collections
import pathlib

import keras
import numpy as np
from absl import app, flags

import fedstate as fs

TEXT = flags.DEFINE_string(
    "text",
    None,
    "Speeches between blank lines, each under a line 'SPEAKER:', as char-rnn's tinyshakespeare.",
    required=True,
)
ROUNDS = flags.DEFINE_integer("rounds", 60, "How many rounds to run.")

LENGTH = 80


def windows_by_speaker(text: str) -> tuple[dict[str, np.ndarray], int]:
    """Each speaker's rows of LENGTH + 1 codes, padded with 0, and the number of codes."""
    lines: dict[str, list[str]] = collections.defaultdict(list)
    for speech in text.split("\n\n"):
        speaker, _, words = speech.strip().partition("\n")
        lines[speaker.removesuffix(":")] += words.splitlines()
    codes = {character: code for code, character in enumerate(sorted(set(text)), 1)}
    windows = {}
    for speaker, spoken in lines.items():
        if row := [codes[character] for character in "\n".join(spoken)]:
            windows[speaker] = np.pad(row, (0, -len(row) % (LENGTH + 1))).reshape(-1, LENGTH + 1)
    return windows, len(codes) + 1


def as_data(windows: dict[str, np.ndarray]) -> fs.FederatedData:
    """Sample weights of zero hide the padding."""
    return fs.FederatedData.from_clients(
        {speaker: (w[:, :-1], w[:, 1:], w[:, 1:] > 0) for speaker, w in windows.items()}
    )


def main(argv: list[str]) -> None:
    windows, codes = windows_by_speaker(pathlib.Path(TEXT.value).read_text(encoding="utf-8-sig"))
    train = as_data({speaker: w[len(w) // 10 :] for speaker, w in windows.items()})
    test = as_data({speaker: w[: len(w) // 10] for speaker, w in windows.items()})
    keras.utils.set_random_seed(0)
    layers = keras.layers
    body = [
        layers.Embedding(codes, 8),
        layers.LSTM(256, return_sequences=True),
        layers.Dense(codes),
    ]
    sim = fs.Simulation(
        keras.Sequential([keras.Input((LENGTH,), dtype="int32"), *body]),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        train,
        client=fs.Client(fs.optimizers.sgd(1.0), batch_size=4, clip_norm=1.0, max_steps=50),
        server=fs.Server(optimizer=fs.optimizers.sgd(1.0, momentum=0.9)),
        clients_per_round=10,
        weighted_metrics=["accuracy"],
    )
    print(train, sim.plan, sep="\n")
    state, _ = sim.run(sim.initialize(), ROUNDS.value)
    print(f"test accuracy: {sim.evaluate(state, test)['accuracy']:.3f}")


if __name__ == "__main__":
    app.run(main)
