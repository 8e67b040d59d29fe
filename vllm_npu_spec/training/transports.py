"""How a trainer's tensors reach the workers: each backend's sender, and its receiver.

Workers gather an update in host memory, so none of these needs a card's own network.
"""

import os
import socket
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta
from tempfile import TemporaryDirectory
from typing import Any, ClassVar, Self

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from vllm.distributed.utils import stateless_init_torch_distributed_process_group
from vllm.distributed.weight_transfer.base import TrainerInitInfo, TrainerWeightTransferEngine
from vllm.distributed.weight_transfer.factory import WeightTransferTrainerFactory

Weights = Iterable[tuple[str, Tensor]]
TIMEOUT = timedelta(minutes=5)


@dataclass
class GlooInit(TrainerInitInfo):
    """`world_size` counts the sender and all workers. The sender listens on that address."""

    backend: ClassVar[str] = "gloo"
    master_address: str
    master_port: int
    world_size: int
    bucket_bytes: int = 1 << 30


@dataclass
class SharedMemoryInit(TrainerInitInfo):
    backend: ClassVar[str] = "shm"
    folder: str = "/dev/shm"
    bucket_bytes: int = 1 << 30


class Sender(TrainerWeightTransferEngine):
    """Every rank of the trainer walks the weights, which may gather them, and the first sends."""

    info: Any

    @classmethod
    def trainer_init(cls, init_info: Any, *, client: Any, source: Any = None) -> Self:
        sender = cls(client=client, source=source, is_sender=init_info.is_sender)
        sender.info = init_info
        if sender.is_sender:
            sender.connect()
        return sender

    def connect(self) -> None:
        self.client.init_weight_transfer_engine({})

    def send_weights(self) -> None:
        if not self.is_sender:
            for _ in self.source.iter_full():
                pass
            return
        self.client.start_weight_update()
        bucket: dict[str, Tensor] = {}
        size = 0
        for name, tensor in self.source.iter_full():
            if bucket and size + tensor.nbytes > self.info.bucket_bytes:
                self.send(bucket)
                bucket, size = {}, 0
            bucket[name] = tensor.detach().to("cpu", copy=True).contiguous()
            size += tensor.nbytes
        self.send(bucket)
        self.client.finish_weight_update()

    def send(self, bucket: dict[str, Tensor]) -> None:
        raise NotImplementedError


class GlooSender(Sender):
    init_info_cls = GlooInit

    def connect(self) -> None:
        host, port, size = self.info.master_address, self.info.master_port, self.info.world_size
        init = {"master_address": host, "master_port": port, "world_size": size, "rank_offset": 1}
        listener = socket.create_server((host, port))  # torch would listen on every address.
        with ThreadPoolExecutor(1) as pool:
            joined = pool.submit(_join, host, port, 0, size, listener)
            self.client.init_weight_transfer_engine(init)
            self.group = joined.result()

    def send(self, bucket: dict[str, Tensor]) -> None:
        sent = [self.group.broadcast(_bytes_of(x), 0) for x in bucket.values()]
        self.client.update_weights(
            {
                "names": list(bucket),
                "dtype_names": [str(x.dtype).removeprefix("torch.") for x in bucket.values()],
                "shapes": [list(x.shape) for x in bucket.values()],
            }
        )
        for work in sent:
            work.wait()


class SharedMemorySender(Sender):
    init_info_cls = SharedMemoryInit

    def send(self, bucket: dict[str, Tensor]) -> None:
        with TemporaryDirectory(dir=self.info.folder) as folder:
            save_file(bucket, path := os.path.join(folder, "bucket.safetensors"))
            self.client.update_weights({"path": path})


class Receiver:
    """For vLLM's `inproc`, whose tensors come by reference."""

    def __init__(self, worker: int) -> None:
        """`worker` counts all of the server's. Further arguments are the request's `init_info`."""

    def receive(self, **update_info: Any) -> Weights:
        return update_info["weights"]


class GlooReceiver(Receiver):
    def __init__(
        self, worker: int, master_address: str, master_port: int, world_size: int, rank_offset: int
    ) -> None:
        if not 0 < rank_offset + worker < world_size:
            raise ValueError(f"A world_size of {world_size} must count the sender and all workers.")
        self.group = _join(master_address, master_port, rank_offset + worker, world_size)

    def receive(self, **update_info: Any) -> Weights:
        """All of them first, so that a tensor which fails to load leaves the group in step."""
        fields = (update_info[key] for key in ("names", "dtype_names", "shapes"))
        weights = [
            (name, torch.empty(shape, dtype=getattr(torch, dtype)))
            for name, dtype, shape in zip(*fields, strict=True)
        ]
        for work in [self.group.broadcast(_bytes_of(x), 0) for _, x in weights]:
            work.wait()
        return weights


class SharedMemoryReceiver(Receiver):
    def receive(self, **update_info: Any) -> Iterator[tuple[str, Tensor]]:
        with safe_open(update_info["path"], "pt") as file:
            yield from ((name, file.get_tensor(name)) for name in file.offset_keys())


RECEIVERS: dict[str, type[Receiver]] = {
    "gloo": GlooReceiver,
    "shm": SharedMemoryReceiver,
    "inproc": Receiver,
}


def _join(host: str, port: int, rank: int, size: int, listener: socket.socket | None = None) -> Any:
    return stateless_init_torch_distributed_process_group(
        host, port, rank, size, "gloo", listen_socket=listener, timeout=TIMEOUT
    )


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)


for _sender in (GlooSender, SharedMemorySender):
    WeightTransferTrainerFactory.register_engine(_sender.init_info_cls.backend, _sender)
