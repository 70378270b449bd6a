"""Sending only the largest part of an update."""

import math
from dataclasses import dataclass

from fedlib.algorithms.base import Wrapper
from fedlib.algorithms.context import Client, Server, Terms, Upload, check_upload
from fedlib.errors import check_number


@dataclass(frozen=True)
class Compressed(Wrapper):
    """e_i ← e_i + u_i − w; the client sends the ⌈keep·d⌉ largest of e_i, and sets them to zero.

    d counts the weights that are not personal. Buffers, extras and the broadcast are sent whole.
    Stich, Cordonnier and Jaggi, "Sparsified SGD with Memory".
    """

    keep: float = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("keep", self.keep, "(0, 1]")
        if isinstance(self.algorithm, Wrapper):
            raise self.refusal("a robust rule needs whole updates, and one compression is enough")

    def begin(self, client: Client, server: Server) -> Terms:
        # Until `send`, the algorithm inside has the state to itself.
        vars(client)["unsent"] = client.state.pop("compressed/unsent", 0)
        return self.algorithm.begin(client, server)

    def send(self, client: Client, upload: Upload, server: Server) -> Upload:
        upload = check_upload("send", self.algorithm.send(client, upload, server), server)
        if upload.indices is not None:
            raise self.refusal("it sends indices of its own, and one compression is enough")
        if any(extra.numel() >= len(server.weights) for extra in upload.extras.values()):
            raise self.refusal("its extras are as large as the model, and would be sent whole")
        shared = len(server.weights) - server.personal
        owed = upload.weights - server.weights + vars(client)["unsent"]
        largest = owed.abs().topk(math.ceil(self.keep * shared - 1e-9), sorted=False).indices
        largest = largest[owed[largest] != 0]  # personal weights never change
        unsent = owed.index_fill(0, largest, 0)
        client.state["compressed/unsent"] = unsent
        weights = server.weights + (owed - unsent)
        if 2 * len(largest) >= shared:  # the indices would cost more than they save
            return upload._replace(weights=weights)
        return upload._replace(weights=weights[largest], indices=largest.int())
