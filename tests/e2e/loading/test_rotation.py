"""A head that was made for the original drafts the same on a target that QuaRot has rotated."""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.helpers.drafts import assert_best_drafts, watch_drafts
from tests.helpers.engine import EXACT, assert_greedy, drafted_by, generate, greedy
from tests.helpers.models import block_heads, heads
from tests.helpers.models.quantized import edit_json
from tests.helpers.models.targets import VOCAB
from tests.helpers.models.zoo import Checkpoint
from tests.helpers.w8a8 import PROMPTS, small_engine
from vllm_npu_spec.loading.quantization.formats import DESCRIPTION, ROTATION_FILE

# Each norm, and the layers that read it.
READERS = {
    "input_layernorm": ("q_proj", "k_proj", "v_proj", "q_a_proj", "kv_a_proj_with_mqa"),
    "post_attention_layernorm": ("gate_proj", "up_proj", "w1", "w3", "gate"),
}


def rotated(zoo, checkpoint, with_gain=False):
    """ModelSlim's QuaRot with no rounding. `with_gain` adds what its recipes for GLM-5 store."""
    folder = shutil.copytree(checkpoint.path, zoo.folder(), dirs_exist_ok=True)
    old, new = load_file(folder / "model.safetensors"), {}
    gain = old["model.norm.weight"]
    noise = torch.randn(len(gain), len(gain), generator=torch.Generator().manual_seed(0))
    q = torch.linalg.qr(noise).Q.contiguous()
    for name, weight in old.items():
        layer, leaf = ".".join(name.split(".")[:3]), name.split(".")[-2]
        norm = next((norm for norm, readers in READERS.items() if leaf in readers), None)
        if not name.endswith("weight"):
            pass
        elif norm:
            weight = weight * old[f"{layer}.{norm}.weight"] @ q
        elif leaf in (*READERS, "norm", "enorm", "hnorm"):
            weight = torch.ones_like(weight)
        elif leaf in ("o_proj", "down_proj", "w2"):
            weight = q.T @ weight
        elif leaf == "embed_tokens":
            weight = weight @ q
        elif leaf in ("lm_head", "head"):
            weight = weight * old.get(f"{layer}.shared_head.norm.weight", gain) @ q
        elif leaf == "eh_proj":
            gains = torch.cat([old[f"{layer}.{norm}.weight"] for norm in ("enorm", "hnorm")])
            weight = q.T @ (weight * gains) @ torch.block_diag(q, q)
        new[name] = weight
    save_file(new, folder / "model.safetensors")
    (folder / "optional").mkdir()
    save_file({"global_rotation": q}, folder / "optional/quarot.safetensors")
    if with_gain:
        save_file({"rot.weight": (q.T * gain @ q).contiguous()}, folder / "rot.safetensors")
    quarot = {"quarot": {"rotation_map": {"global_rotation": "optional/quarot.safetensors"}}}
    description = dict.fromkeys(new, "FLOAT") | {"optional": quarot, "is_rot_used": with_gain}
    (folder / "quant_model_description.json").write_text(json.dumps(description))
    return Checkpoint(str(folder), checkpoint.module)


def edited(head, drop=(), add=None, **settings):
    file = Path(head.path, "model.safetensors")
    kept = {name: tensor for name, tensor in load_file(file).items() if name not in drop}
    save_file(kept | (add or {}), file)
    edit_json(head, "config.json", **settings)
    return head


def drafts_on(target, head, method="eagle3", **options):
    with small_engine(target, drafted_by(head, 2, method), **options) as llm:
        assert_greedy(target, PROMPTS, generate(llm, PROMPTS, greedy(4)))
        return watch_drafts(llm, PROMPTS[1:], greedy(8))


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_head_that_shares_the_embedding(zoo, monkeypatch, ranks):
    monkeypatch.setenv("VLLM_ALLOW_INSECURE_SERIALIZATION", "1")
    original = zoo.target(num_hidden_layers=4)
    head = heads.speculators(zoo, original, k=2)
    histories = drafts_on(rotated(zoo, original), head, tensor_parallel_size=ranks)
    assert_best_drafts(histories, partial(head.module.drafts, original.module), 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "entry", [{}, {"rotation_map": {"global_rotation": f"../{ROTATION_FILE}"}}]
)
def test_an_export_made_on_several_cards(zoo, entry):
    """ModelSlim 26.1 then drops the rotation's entry, or gives its path from a rank's folder."""
    original = zoo.target(num_hidden_layers=4)
    target, head = rotated(zoo, original), heads.speculators(zoo, original, k=2)
    edit_json(target, DESCRIPTION, optional={"quarot": entry} if entry else {})
    assert_best_drafts(drafts_on(target, head), partial(head.module.drafts, original.module), 2)


@pytest.mark.slow
def test_minimax(zoo):
    original = zoo.target("minimax_m2", num_hidden_layers=4)
    head = heads.specforge(zoo, original)
    histories = drafts_on(rotated(zoo, original), head)
    assert_best_drafts(histories, partial(head.module.drafts, original.module), 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "make_head"), [("dflash", block_heads.z_lab), ("dspark", block_heads.deepspec)]
)
def test_a_block_head(zoo, method, make_head):
    """The first shares the target's embedding and output layer, and the second has its own."""
    original = zoo.target(num_hidden_layers=4)
    head = make_head(zoo, original)
    histories = drafts_on(rotated(zoo, original, with_gain=method == "dflash"), head, method)
    assert_best_drafts(histories, partial(head.module.drafts, original.module), 2)


def without_output_layer(zoo, target, **changes):
    own = "lm_head.weight", "d2t", "t2d"
    return edited(heads.specforge(zoo, target, draft_vocab_size=VOCAB), own, **changes)


@pytest.mark.slow
@pytest.mark.skipif(not EXACT, reason="near ties would part the two runs")
@pytest.mark.parametrize("norms", ["fc_norm", "norm_before_fc"])
def test_a_head_with_norms_before_its_projection_that_shares_the_output_layer(zoo, norms):
    original = zoo.target(num_hidden_layers=4)
    gains = 0.5 + torch.rand(3, 128, generator=torch.Generator().manual_seed(0))
    tensors = {"input_norm.weight": gains.flatten()}
    if norms == "fc_norm":
        tensors = {f"fc_norm.{i}.weight": gain.clone() for i, gain in enumerate(gains)}
    head = without_output_layer(zoo, original, add=tensors, **{norms: True})
    assert drafts_on(rotated(zoo, original, with_gain=True), head) == drafts_on(original, head)


@pytest.mark.slow
def test_what_cannot_be_folded_is_refused(zoo):
    original = zoo.target(num_hidden_layers=4)
    target = rotated(zoo, original)
    with pytest.raises(ValueError, match="needs its original output layer"):
        drafts_on(target, without_output_layer(zoo, original))
    Path(target.path, "optional/quarot.safetensors").unlink()
    with pytest.raises(ValueError, match=r"optional/quarot\.safetensors is missing or damaged"):
        drafts_on(target, heads.specforge(zoo, original))


@pytest.mark.slow
def test_a_rotated_mtp_module_gets_the_gain_back_and_keeps_its_output_layer(zoo):
    """Only the first draft: the gain of the module's own last norm is not stored."""
    original, mtp = zoo.with_mtp("deepseek")
    target = rotated(zoo, original, with_gain=True)
    with small_engine(target, {"method": "mtp", "num_speculative_tokens": 1}) as llm:
        histories = watch_drafts(llm, PROMPTS[1:], greedy(10))
    assert_best_drafts(histories, partial(mtp.drafts, original.module), 1)
