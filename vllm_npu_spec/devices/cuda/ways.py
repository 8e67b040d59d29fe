"""CUDA's ways. Start-up and `check` both work from this list."""

from vllm_npu_spec.ops.ways import TORCH, Offers, Way, Work, either

OFFERS: Offers = {
    "linear": Work((Way(TORCH),)),
    **dict.fromkeys(("rms_norm", "add_rms_norm", "swiglu", "rope", "write_kv"), either("triton")),
    "int8_linear": either("cublas"),
    **dict.fromkeys(
        ("dense_attention", "eager_attention", "attention", "latent_attention", "experts"),
        either("triton", only_if_needed=True),
    ),
    "sampling": either("triton", only_if_needed=True),
}
