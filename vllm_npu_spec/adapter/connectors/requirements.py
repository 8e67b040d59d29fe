"""What a prefiller and a decoder must agree on, for one's blocks to be right in the other."""

import hashlib
from contextlib import suppress
from pathlib import Path

from huggingface_hub import snapshot_download
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.model_loader.weight_utils import maybe_download_from_modelscope

from vllm_npu_spec.cache.pool import Cache

SAMPLES, SAMPLE_BYTES = 64, 256  # of each weight file


def peer_requirements(
    config: VllmConfig, cache: Cache, drafter_caches: bool, any_size: bool
) -> str:
    """K is not among them, as the first draft pass stores the same keys for any K.

    `any_size` says that the connector can move these pages between other numbers of ranks.
    """
    model, spec, parallel = config.model_config, config.speculative_config, config.parallel_config
    downloads, drafter = config.load_config.download_dir, "none"
    if drafter_caches:
        drafter = f"{spec.method}-{_fingerprint(spec.draft_model_config, downloads)}"
    requirements = {
        "model": _fingerprint(model, downloads),
        "drafter": drafter,
        "dtype": str(model.dtype).removeprefix("torch."),
        # Kernels differ in the order in which they store a rotary key's elements.
        "device": cache.device.name,
        "latents": cache.device.kernels.ways.of("latents"),
        "block_size": config.cache_config.block_size,
        "head_bytes": sum(lane[0, :, 0].nbytes for lane in cache.lanes),
        "windows": ",".join(str(group.window or "all") for group in cache.groupings),
        "tensor_parallel_size": "any" if any_size else parallel.tensor_parallel_size,
        "decode_context_parallel_size": parallel.decode_context_parallel_size,
    }
    if cache.snapshots:
        requirements["state"] = cache.snapshots.form
    return " ".join(f"{name}={value}" for name, value in requirements.items())


def _fingerprint(model: ModelConfig, downloads: str | None) -> str:
    """From samples of the weights, as one path can hold different models on two hosts.

    The rotary settings count too: they change the keys, and launch lines often override them.
    """
    rope = getattr(model.hf_text_config, "rope_parameters", None) or {}
    files = _weight_files(model, downloads)
    digest = hashlib.sha256(repr((sorted(rope.items()), len(files) or model.model)).encode())
    for path in files:
        size = path.stat().st_size
        with path.open("rb", buffering=0) as file:
            for sample in range(SAMPLES):
                file.seek(size * sample // SAMPLES)
                digest.update(file.read(SAMPLE_BYTES))
    return digest.hexdigest()[:8]


def _weight_files(model: ModelConfig, downloads: str | None) -> list[Path]:
    """Empty if the weights are neither in a folder nor in a hub's cache."""
    cached = maybe_download_from_modelscope(
        model.model, model.revision, downloads, None, "config.json"
    )
    folder = Path(cached or model.model)
    if not folder.is_dir():
        place = {"revision": model.revision, "cache_dir": downloads}
        with suppress(OSError, ValueError):
            folder = Path(
                snapshot_download(model.model, local_files_only=True, ignore_patterns="*", **place)
            )
    found = (sorted(folder.glob(pattern)) for pattern in ("*.safetensors", "*.bin", "*.pt"))
    return next(filter(None, found), [])
