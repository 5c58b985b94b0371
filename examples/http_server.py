"""Buffered asynchronous training (FedBuff) over HTTP on loopback, with a kill and a resume.

Run without flags, it starts a server and four clients as processes of their own. A real deployment
also needs TLS, and must take a client's id from its login.
"""

import contextlib
import http.client
import http.server
import io
import subprocess
import sys
import tempfile
import threading
import time
import urllib.parse

import numpy as np
from absl import app, flags
from sklearn.datasets import load_digits

import fedstate as fs

ROLE = flags.DEFINE_enum("role", "all", ["all", "server", "client"], "Which part to play.")
PORT = flags.DEFINE_integer("port", 0, "The server's; 0 takes a free one.")
FOLDER = flags.DEFINE_string("folder", "state", "Where the server keeps its checkpoints.")
CLIENT = flags.DEFINE_integer("client", 0, "A client's number.")
ROUNDS = flags.DEFINE_integer("rounds", 60, "How many rounds to reach.")

CLIENTS, BUFFER, LONGEST_MESSAGE = 4, 2, 1 << 20
FIRST = fs.ModelWeights({"kernel": np.zeros((64, 10), "f4"), "bias": np.zeros(10, "f4")})


class Coordinator(http.server.ThreadingHTTPServer):
    """Closes a round whenever `BUFFER` updates have arrived, and saves it before anyone sees it."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", PORT.value), Handler)
        self.server, self.lock = fs.Server(max_staleness=4), threading.Lock()
        self.checkpoints = fs.checkpoint.Manager(FOLDER.value)
        first = self.server.initialize(FIRST)
        self.state = self.checkpoints.latest(like=first) or first
        self.current = self.server.open(self.state)

    def receive(self, update: fs.ClientUpdate) -> str | None:
        reason = self.current.add(update)
        with self.lock:
            if self.current.accepted >= BUFFER and self.state.round_num < ROUNDS.value:
                state, _ = self.current.close()
                self.checkpoints.save(state)
                self.state, self.current = state, self.server.open(state)
        return reason


class Handler(http.server.BaseHTTPRequestHandler):
    server: Coordinator

    def do_GET(self) -> None:
        state, file = self.server.state, io.BytesIO()
        np.savez(file, round=state.round_num, **state.model.trainable)
        self.answer(200, file.getvalue())

    def do_POST(self) -> None:
        query = dict(urllib.parse.parse_qsl(urllib.parse.urlsplit(self.path).query))
        try:
            length, rows, base = map(
                int, (self.headers["Content-Length"], query["rows"], query["round"])
            )
            if not 0 <= length <= LONGEST_MESSAGE:
                raise ValueError("the message is too long")
            update = fs.ClientUpdate.from_delta(self.rfile.read(length), rows, query["id"], base)
        except (KeyError, TypeError, ValueError) as error:
            self.answer(400, repr(error).encode())
        else:
            reason = self.server.receive(update)
            self.answer(409 if reason else 200, (reason or "").encode())

    def answer(self, status: int, body: bytes) -> None:
        self.send_response_only(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def ask(port: int, method: str, path: str = "/", body: bytes | None = None) -> bytes:
    """Tries again for a minute, since the server may be restarting."""
    for _ in range(600):
        with (
            contextlib.suppress(OSError, http.client.HTTPException),
            contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, 60)) as connection,
        ):
            connection.request(method, path, body)
            return connection.getresponse().read()
        time.sleep(0.1)
    raise TimeoutError("the server does not answer")


def fetch(port: int) -> tuple[int, dict[str, np.ndarray]]:
    weights = dict(np.load(io.BytesIO(ask(port, "GET"))))
    return int(weights.pop("round")), weights


def client(number: int) -> None:
    """Softmax regression in NumPy. The higher its number, the slower it is."""
    x, y = load_digits(return_X_y=True)
    own = fs.partition.dirichlet(y, CLIENTS, alpha=1.0) == number
    x, labels, codec = x[own] / 16, np.eye(10)[y[own]], fs.compression.quantize(bits=8)
    while (found := fetch(PORT.value))[0] < ROUNDS.value:
        base, weights = found
        delta = {name: np.zeros_like(array) for name, array in weights.items()}
        for _ in range(10):
            odds = np.exp(
                x @ (weights["kernel"] + delta["kernel"]) + weights["bias"] + delta["bias"]
            )
            error = (odds / odds.sum(1, keepdims=True) - labels) / len(x)
            delta["kernel"] -= 0.5 * x.T @ error
            delta["bias"] -= 0.5 * error.sum(0)
        time.sleep(0.02 * (1 + number))
        ask(PORT.value, "POST", f"/?id={number}&rows={len(x)}&round={base}", codec.encode(delta))


def everything(stack: contextlib.ExitStack) -> None:
    folder = stack.enter_context(tempfile.TemporaryDirectory())

    def start(*options: str) -> "subprocess.Popen[bytes]":
        command = [sys.executable, __file__, f"--rounds={ROUNDS.value}", f"--folder={folder}"]
        process = stack.enter_context(
            subprocess.Popen([*command, *options], stdout=subprocess.PIPE)
        )
        stack.callback(process.kill)
        return process

    def wait_for(round_num: int) -> dict[str, np.ndarray]:
        while (found := fetch(port))[0] < round_num:
            time.sleep(0.02)
        return found[1]

    server = start("--role=server")
    assert server.stdout
    port = int(server.stdout.readline())
    for number in range(CLIENTS):
        start("--role=client", f"--port={port}", f"--client={number}")
    wait_for(ROUNDS.value // 2)
    server.kill()
    server.wait()
    start("--role=server", f"--port={port}")
    print(f"The server was killed, and is back at round {fetch(port)[0]}.")
    weights, (x, y) = wait_for(ROUNDS.value), load_digits(return_X_y=True)
    right = (x / 16 @ weights["kernel"] + weights["bias"]).argmax(1) == y
    print(f"After round {ROUNDS.value}, accuracy: {right.mean():.3f}")


def main(argv: list[str]) -> None:
    if ROLE.value == "server":
        coordinator = Coordinator()
        print(coordinator.server_address[1], flush=True)
        coordinator.serve_forever()
    elif ROLE.value == "client":
        client(CLIENT.value)
    else:
        with contextlib.ExitStack() as stack:
            everything(stack)


if __name__ == "__main__":
    app.run(main)
