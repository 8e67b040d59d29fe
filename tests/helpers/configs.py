"""An engine's config without the engine, and checkpoints with an edited config."""

import json
import shutil

from vllm import EngineArgs

from tests.helpers.engine import DTYPE


def configure(model, **options):
    """All that precedes the loading of weights."""
    options = {"dtype": DTYPE, "max_model_len": 256} | options
    return EngineArgs(getattr(model, "path", model), **options).create_engine_config()


def edited(zoo, checkpoint, **changes):
    folder = shutil.copytree(checkpoint.path, zoo.folder(), dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    return str(folder)
