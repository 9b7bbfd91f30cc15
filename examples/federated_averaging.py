"""Federated averaging: five clients train one digit classifier, and share only its weights."""

from importlib import resources

import numpy as np

import onnxgrad

ROUNDS, CLIENTS = 20, 5

bundled = resources.files("onnxgrad_models")
digits = dict(np.load(bundled / "digits.npz"))
held_out = {name: array[1400:] for name, array in digits.items()}

# Each client has four of the ten digits, so none could learn the task alone.
owners = (digits["target"][:1400] // 2 + np.arange(1400) % 2) % CLIENTS
shards = [{name: x[:1400][owners == k] for name, x in digits.items()} for k in range(CLIENTS)]
sizes = np.bincount(owners)

server, *clients = (
    onnxgrad.Trainer(bundled / "digits.onnx", "cross_entropy", onnxgrad.SGD(0.1), threads=1)
    for _ in range(1 + CLIENTS)
)
print(f"held-out accuracy before: {server.evaluate(held_out)['accuracy']:.1%}")

for _ in range(ROUNDS):
    for client, shard in zip(clients, shards, strict=True):
        client.set_weights(server.weights)
        client.fit(shard, epochs=1, batch_size=16, progress=False)
    sent = [client.weights for client in clients]
    server.set_weights({name: np.average([w[name] for w in sent], 0, sizes) for name in sent[0]})

print(f"after {ROUNDS} rounds: {server.evaluate(held_out)['accuracy']:.1%}")
