"""Exports by `msmodelslim quant`, and by the older exporter that its Python interface still has."""

import json
import shutil
import subprocess
import sys
from contextlib import chdir, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from msmodelslim.pytorch.llm_ptq.anti_outlier import AntiOutlier, AntiOutlierConfig
from msmodelslim.pytorch.llm_ptq.llm_ptq_tools import Calibrator, QuantConfig
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.helpers.real_files.heads import TARGET
from tests.helpers.real_files.sources import (
    CALIBRATION,
    FILES,
    TEXT,
    logprobs_of,
    record,
    save_source,
)


@contextmanager
def exporting(name, family, **changes):
    """The body turns the folder `source` into the folder `out`."""
    with TemporaryDirectory() as scratch, chdir(scratch):
        record(name, text=TEXT, original=logprobs_of(save_source("source", family, **changes)))
        yield
        shutil.copytree("out", FILES / name, copy_function=shutil.copyfile)


def quant(recipe, model_type):
    shutil.copy(FILES.parent / "recipes" / recipe, recipe)
    Path("calibration.json").write_text(json.dumps(CALIBRATION))
    command = [Path(sys.executable).with_name("msmodelslim"), "quant", "--device", "cpu"]
    command += ["--model_type", model_type, "--config_path", recipe]
    subprocess.run([*command, "--model_path", "source", "--save_path", "out"], check=True)


def rotate_the_heads_target():
    with TemporaryDirectory() as scratch, chdir(scratch):
        model = AutoModelForCausalLM.from_pretrained(FILES / TARGET, dtype=torch.float32)
        save_source("source", "llama")  # for its tokenizer
        model.save_pretrained("source")
        quant("rotation.yaml", "Qwen3-32B")  # Llama's layers have the same names.
        shutil.copytree("out", FILES / "msmodelslim-rotation", copy_function=shutil.copyfile)


def older_exporter():
    model = AutoModelForCausalLM.from_pretrained("source", dtype="auto")
    tokenizer = AutoTokenizer.from_pretrained("source")
    data = [[tokenizer(text, return_tensors="pt").input_ids] for text in CALIBRATION]
    AntiOutlier(model, data, AntiOutlierConfig(anti_method="m2", dev_type="cpu")).process()
    config = QuantConfig(w_bit=8, a_bit=8, mm_tensor=False, dev_type="cpu")
    calibrator = Calibrator(model, config, calib_data=data)
    calibrator.run()
    calibrator.save("out", save_type=["safe_tensor"])
    # This exporter writes only the weights and their description.
    model.config.save_pretrained("out")
    tokenizer.save_pretrained("out")


if __name__ == "__main__":
    with exporting("msmodelslim-dynamic", "qwen3"):
        quant("dynamic.yaml", "Qwen3-32B")
    # On a CPU, the tool's iter_smooth fails for a model in half precision.
    with exporting("msmodelslim-static", "qwen3", dtype=torch.float32, num_hidden_layers=1):
        quant("static.yaml", "Qwen3-32B")
    with exporting("msmodelslim-moe", "qwen3_moe"):
        quant("moe.yaml", "Qwen3-30B")
    with exporting("msmodelslim-mix", "qwen3"):
        quant("mix.yaml", "Qwen3-32B")
    with exporting("msmodelslim-rotated", "qwen3", num_hidden_layers=1):
        quant("rotated.yaml", "Qwen3-32B")
    with exporting("msmodelslim-w4a8", "qwen3_moe", moe_intermediate_size=64):
        quant("w4a8.yaml", "Qwen3-30B")
    with exporting("msmodelslim-c8", "qwen3", num_hidden_layers=1):
        quant("c8.yaml", "Qwen3-32B")
    rotate_the_heads_target()
    with exporting("msmodelslim-older", "llama", dtype=torch.float16, num_hidden_layers=1):
        older_exporter()
