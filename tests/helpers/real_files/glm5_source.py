"""Write a float GLM-5 with its MTP module to the folder `source`, and record what it gives."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file

from tests.helpers.models.mtp import make_with_mtp, save_mtp
from tests.helpers.models.targets import make_tokenizer
from tests.helpers.models.zoo import Zoo
from tests.helpers.real_files.sources import GROUPED, TEXT, logprobs_of, record

SIZES = dict(GROUPED, num_attention_heads=1, qk_nope_head_dim=32, v_head_dim=32, index_topk=32)
SIZES |= dict(num_hidden_layers=1, first_k_dense_replace=0, indexer_types=["full"])

if __name__ == "__main__":
    torch.set_grad_enabled(False)
    target, mtp = make_with_mtp("glm5", **SIZES)
    # A rotation folds these into other weights. Far from 1, they show whether that is undone.
    for seed, norm in enumerate((target.model.norm, mtp.body.norm)):
        norm.weight.copy_(2.0 ** torch.randint(-2, 2, (64,), generator=torch.manual_seed(seed)))
    drafts = [mtp.drafts(target, TEXT[:length], 1)[0] for length in range(2, len(TEXT))]
    record("glm5-msmodelslim", text=TEXT, original=logprobs_of(target), first_drafts=drafts)

    shutil.move(save_mtp(Zoo(Path()), target.bfloat16(), mtp.bfloat16()).path, "source")
    config = json.loads(Path("source/config.json").read_text())
    del config["layer_types"]  # which ModelSlim's older transformers does not accept
    Path("source/config.json").write_text(json.dumps(config, indent=2))
    files = dict.fromkeys(load_file("source/model.safetensors"), "model.safetensors")
    Path("source/model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    tokenizer = make_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.save_pretrained("source")
