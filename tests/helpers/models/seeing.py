"""Tiny vision models with their processors, as transformers saves them."""

import json
import shutil
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.helpers.models.hybrid import (
    HYBRIDS,
    QwenMtp,
    mtp_tensors,
    randomise_hybrid,
    text_config,
)
from tests.helpers.models.targets import COMMON, MOE, TOWER, make_config, randomise
from tests.helpers.models.zoo import Checkpoint

START, END, IMAGE, VIDEO = SPECIAL = range(252, 256)  # in place of bytes that no test has
QWEN = "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"
GEMMA = "<start_of_image>", "<end_of_image>", "<image_soft_token>", "<unused>"
NEWLINES = ["\n" * count for count in range(1, 5)]  # vLLM looks them up for Gemma3.
KIMI = "<|media_begin|>", "<|media_end|>", "<|media_pad|>", "<|kimi_k25_video_placeholder|>"
FAMILIES = "qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe", "kimi_k25", "gemma3"
DEPTH = 4
QWEN_TOWER = dict(
    depth=2, hidden_size=144, intermediate_size=32, num_heads=2, out_hidden_size=128, patch_size=14
) | dict(num_position_embeddings=16)  # Its heads have the published size of 72.
QWEN_IDS = dict(
    vision_start_token_id=START, vision_end_token_id=END, image_token_id=IMAGE, video_token_id=VIDEO
)
QWEN_ROPE = dict(
    rope_type="default", rope_theta=1e4, mrope_section=[12, 10, 10], mrope_interleaved=True
)
# The published form. transformers' own class has other keys, which vLLM cannot read.
KIMI_PROCESSOR = dict(
    in_patch_limit=1024,
    in_patch_limit_each_frame=256,
    in_patch_limit_video=None,
    patch_limit_on_one_side=64,
    fixed_output_tokens=None,
    patch_size=14,
    merge_kernel_size=2,
    temporal_merge_kernel_size=4,
    image_mean=[0.5] * 3,
    image_std=[0.5] * 3,
    sample_fps=2.0,
    timestamp_mode="hh:mm:ss.fff",
)


def picture(seed, width=4, height=3):
    """Sized in tokens, for the families that do not resize."""
    coarse = np.random.default_rng(seed).integers(256, size=(4 * height, 4 * width, 3), dtype="u1")
    return Image.fromarray(coarse.repeat(7, 0).repeat(7, 1))


def tokenizer_with(words, **named):
    alphabet = [*sorted(pre_tokenizers.ByteLevel.alphabet())[: VIDEO + 1 - len(words)], *words]
    tokenizer = Tokenizer(models.BPE({word: i for i, word in enumerate(alphabet)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([*words, "<end>", "<user>", "<model>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", extra_special_tokens=named
    )


def qwen(family):
    if family in HYBRIDS:
        outer, text, more = getattr(transformers, HYBRIDS[family][2]), text_config(family), {}
    else:
        outer = transformers.Qwen3VLMoeConfig if "moe" in family else transformers.Qwen3VLConfig
        text = COMMON | dict(head_dim=64, num_hidden_layers=DEPTH, rope_parameters=QWEN_ROPE)
        text |= dict(MOE, num_experts=8, moe_intermediate_size=96) if "moe" in family else {}
        more = dict(deepstack_visual_indexes=[0, 1])
    config = outer(
        text_config=text, vision_config=QWEN_TOWER | more, tie_word_embeddings=False, **QWEN_IDS
    )
    sizes = dict(patch_size=14, size={"shortest_edge": 28 * 28, "longest_edge": 28 * 28 * 256})
    sizes |= dict(image_mean=[0.5] * 3, image_std=[0.5] * 3)
    images = transformers.Qwen2VLImageProcessor(**sizes)
    videos = transformers.Qwen3VLVideoProcessor(**sizes)
    return (
        config,
        transformers.Qwen3VLProcessor(images, tokenizer_with(QWEN), videos),
        "".join((QWEN[0], QWEN[2], QWEN[1])),
    )


def gemma():
    config = transformers.Gemma3Config(
        text_config=make_config(
            "gemma3",
            num_hidden_layers=DEPTH,
            layer_types=["sliding_attention", "full_attention"] * 2,
            final_logit_softcapping=None,
        ),
        vision_config=dict(TOWER, image_size=56, patch_size=14, vision_use_head=False),
        mm_tokens_per_image=16,  # more than its window of 12
        boi_token_index=START,
        eoi_token_index=END,
        image_token_index=IMAGE,
        tie_word_embeddings=False,
    )
    names = dict(boi_token=GEMMA[0], eoi_token=GEMMA[1], image_token=GEMMA[2])
    images = transformers.Gemma3ImageProcessor(size={"height": 56, "width": 56})
    processor = transformers.Gemma3Processor(
        images, tokenizer_with([*NEWLINES, *GEMMA], **names), None, 16
    )
    return config, processor, GEMMA[0]


def llava():
    """Which no family lists."""
    tower = dict(
        TOWER, model_type="clip_vision_model", image_size=56, patch_size=14, num_hidden_layers=2
    )
    config = transformers.LlavaConfig(
        text_config=make_config("llama", num_hidden_layers=DEPTH),
        vision_config=tower,
        image_token_index=IMAGE,
        tie_word_embeddings=False,
    )
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 56}, crop_size=56)
    tokenizer = tokenizer_with(("<a>", "<b>", "<image>", "<c>"))
    processor = transformers.LlavaProcessor(
        images, tokenizer, 14, "default", num_additional_image_tokens=1
    )
    return config, processor, "<image>"


def kimi():
    config = transformers.Kimi_K25Config(
        text_config=make_config("kimi_k2", num_hidden_layers=DEPTH),
        vision_config=dict(TOWER, pos_emb_height=4, pos_emb_width=4),
        projection_hidden_size=TOWER["hidden_size"],
        tie_word_embeddings=False,
        **QWEN_IDS,
    )
    parts = transformers.Kimi_K25ImageProcessor(), tokenizer_with(KIMI)
    processor = transformers.Kimi_K25Processor(*parts, transformers.Kimi_K25VideoProcessor())
    return config, processor, "".join((KIMI[0], KIMI[2], KIMI[1]))


@cache
def seeing(zoo, family, seed=0):
    """`mark` stands for a picture in a prompt."""
    config, processor, mark = {"gemma3": gemma, "kimi_k25": kimi, "llava": llava}.get(
        family, lambda: qwen(family)
    )()
    module = transformers.AutoModelForImageTextToText.from_config(config)
    module = (randomise_hybrid if family in HYBRIDS else randomise)(module, seed)
    folder, mtp = zoo.folder(), None
    module.save_pretrained(folder)
    processor.chat_template = processor.tokenizer.chat_template = (
        "{% for m in messages %}<user>{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for part in m.content %}{% if part.type == 'text' %}{{ part.text }}{% else %}"
        + mark
        + "{% endif %}{% endfor %}{% endif %}<end>{% endfor %}<model>"
    )
    if family == "kimi_k25":
        processor.tokenizer.save_pretrained(folder)
        (folder / "preprocessor_config.json").write_text(
            json.dumps({"media_proc_cfg": KIMI_PROCESSOR})
        )
    else:
        processor.save_pretrained(folder)
    if family in HYBRIDS:
        layer = dict(num_hidden_layers=1, layer_types=["full_attention"])
        mtp, file = (
            randomise_hybrid(QwenMtp(text_config(family, **layer)), 6),
            folder / "model.safetensors",
        )
        save_file(load_file(file) | dict(mtp_tensors(mtp)), file, metadata={"format": "pt"})
    return SimpleNamespace(path=str(folder), module=module, processor=processor, mark=mark, mtp=mtp)


def edited(zoo, target, edit):
    """A copy whose tensors have gone through `edit`."""
    folder = Path(shutil.copytree(target.path, zoo.folder(), dirs_exist_ok=True))
    save_file(edit(load_file(folder / "model.safetensors")), folder / "model.safetensors")
    return SimpleNamespace(**vars(target) | {"path": str(folder)})


class Looking:
    """transformers' model with one request's pictures, to be called as a text model is."""

    def __init__(self, target, text, images=None, videos=None):
        """`text` has a # for each image."""
        self.target, self.module = target, target.module
        text = text.replace("#", target.mark).replace("@", "".join((QWEN[0], QWEN[3], QWEN[1])))
        media, options = {"image": images} if images else {}, {}
        if videos:
            metadata = dict(
                fps=2.0, total_num_frames=len(videos), frames_indices=[*range(len(videos))]
            )
            frames = np.stack(videos)
            media["video"] = frames, metadata | {"do_sample_frames": False}
            options = dict(videos=[frames], video_metadata=[metadata], do_sample_frames=False)
        if images and target.module.config.model_type == "kimi_k25":
            media = {"vision_chunk": [{"type": "image", "image": image} for image in images]}
        self.request = {"prompt": text, "multi_modal_data": media}
        self.inputs = target.processor(text=[text], images=images, return_tensors="pt", **options)
        self.prompt = self.inputs.pop("input_ids")[0].tolist()
        self.checkpoint = Checkpoint(target.path, self)

    def get_input_embeddings(self):
        return self.module.get_input_embeddings()

    @torch.no_grad()
    def __call__(self, ids, output_hidden_states=False):
        """Its states are the inputs of the layers, and the last is normalised."""
        inputs = {k: v for k, v in self.inputs.items() if "pixel" in k or "grid" in k}
        for name in self.inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
            inputs[name] = torch.nn.functional.pad(
                self.inputs[name], (0, ids.shape[1] - len(self.prompt))
            )
        decoder, states = self.module.get_decoder(), []
        hooks = [
            x.register_forward_pre_hook(lambda _, x: states.append(x[0].clone()))
            for x in decoder.layers
        ]
        hooks.append(decoder.norm.register_forward_hook(lambda _, __, out: states.append(out)))
        hooks.append(decoder.rotary_emb.register_forward_pre_hook(self._note_positions))
        self.module.model.rope_deltas = None
        logits = self.module(input_ids=ids, use_cache=False, **inputs).logits
        for hook in hooks:
            hook.remove()
        return SimpleNamespace(logits=logits, hidden_states=states)

    def _note_positions(self, _, arguments):
        self.positions = arguments[1] if len(arguments) > 1 else None

    @torch.no_grad()
    def mtp_drafts(self, text, k, choose=torch.argmax):
        """It takes the target's input embeddings, one token on, at the target's positions."""
        mtp, states = self.target.mtp, self(torch.tensor([text])).hidden_states
        embeds, features, drafts = states[0][:, 1:], states[-1][:, :-1], []
        positions = self.positions.expand(3, -1, -1)
        positions = torch.cat([positions, positions[..., -1:] + torch.arange(1, k + 1)], -1)
        for _ in range(k):
            both = mtp.pre_fc_norm_embedding(embeds), mtp.pre_fc_norm_hidden(features)
            inputs = dict(position_ids=positions[..., : embeds.shape[1]], use_cache=False)
            hidden = mtp.body(inputs_embeds=mtp.fc(torch.cat(both, -1)), **inputs)[0][:, -1:]
            drafts.append(int(choose(self.module.lm_head(hidden)[0, 0])))
            embeds = torch.cat(
                [embeds, self.get_input_embeddings()(torch.tensor([drafts[-1:]]))], 1
            )
            features = torch.cat([features, hidden], 1)
        return drafts
