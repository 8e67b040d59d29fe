"""GLM-5 in W8A8, by ModelSlim's own adapter and recipe: rotated, smoothed, and with its MTP module.

The adapter has the published sizes and the NPU in its code, so both are replaced here. It wants a
transformers whose GLM-5 has another rope, so the float model comes from the `transformers` tool.
"""

import json
import shutil
import subprocess
import sys
from contextlib import chdir
from dataclasses import fields
from pathlib import Path
from tempfile import TemporaryDirectory

import msmodelslim
import torch
import torch.nn.functional as F
from msmodelslim.cli.__main__ import main
from msmodelslim.model.glm_5 import model, model_adapter
from msmodelslim.model.glm_5.model import Gate, ModelArgs

from tests.helpers.real_files.sources import CALIBRATION, FILES


def shrink_adapter(config):
    class TinyArgs(ModelArgs):
        def __setattr__(self, name, value):
            super().__setattr__(name, 2 if (name, value) == ("num_hidden_layers", 79) else value)

    class TinyGate(Gate):
        def __init__(self, args):  # It makes its bias only at the published width.
            super().__init__(args)
            self.e_score_correction_bias = torch.nn.Parameter(torch.zeros(len(self.weight)).float())

    model.Gate = TinyGate
    names = {field.name for field in fields(ModelArgs)} - {"dtype"}
    sizes = {name: value for name, value in config.items() if name in names}
    model_adapter.ModelArgs = lambda: TinyArgs(**sizes, max_seq_len=256)
    torch.Tensor.npu = torch.Tensor.cpu
    linear = F.linear  # The adapter gives its float32 output layer a 16-bit input.
    F.linear = lambda x, weight, bias=None: linear(x.to(weight.dtype), weight, bias)
    for kind in (torch.Tensor, torch.nn.Module):
        kind.to = lambda x, *args, to=kind.to, **more: to(
            x, *("cpu" if arg == "npu" else arg for arg in args), **more
        )


if __name__ == "__main__":
    with TemporaryDirectory() as scratch, chdir(scratch):
        python = Path(sys.prefix).with_name("transformers") / "bin/python"
        subprocess.run([python, "-m", "tests.helpers.real_files.glm5_source"], check=True)
        shrink_adapter(json.loads(Path("source/config.json").read_text()))
        recipe = Path(msmodelslim.__file__).with_name("lab_practice") / "glm_5/glm_5_w8a8.yaml"
        Path("w8a8.yaml").write_text(recipe.read_text().replace("mix_calib.jsonl", "texts.json"))
        Path("texts.json").write_text(json.dumps(CALIBRATION))
        sys.argv[1:] = ["quant", "--device", "cpu", "--model_type", "GLM-5"]
        sys.argv += ["--config_path", "w8a8.yaml", "--model_path", "source", "--save_path", "out"]
        main()
        recipes = shutil.ignore_patterns("*.yaml")  # The tool copies its own into the export.
        out = FILES / "glm5-msmodelslim"
        shutil.copytree("out", out, copy_function=shutil.copyfile, ignore=recipes)
