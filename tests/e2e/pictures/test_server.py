"""The published SmolVLM through the `openai` client, and pictures as people send them."""

import base64
import io
import json
import zlib

import httpx
import openai
import pytest
import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor
from vllm.multimodal.media import MediaConnector

from tests.helpers.engine import DEVICE, EXACT_BY_DEFAULT
from tests.helpers.models.seeing import SPECIAL, Looking, picture, seeing
from tests.helpers.oracle import assert_sampled
from tests.helpers.pictures import drafter_of, text_only
from tests.helpers.server import serve

pytestmark = pytest.mark.slow
SMOL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def encoded(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def url_of(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def ask(server, model, url, text, tokens, **extra):
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}]
    return server.client.with_options(timeout=600).chat.completions.create(
        model=model,
        messages=[{"role": "user", "content": content}],
        max_tokens=tokens,
        temperature=0,
        extra_body={"return_token_ids": True, **extra},
    )


@pytest.mark.skipif(DEVICE != "cpu", reason="only the CPU's default dtype is exact")
def test_smolvlm_describes_a_picture_with_transformers_tokens(tmp_path):
    image, question = Image.new("RGB", (512, 120), "white"), "Describe the picture."
    ImageDraw.Draw(image).ellipse((200, 10, 300, 110), "red")
    spec = json.dumps({"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1})
    with serve(tmp_path, SMOL, "--speculative-config", spec) as server:
        reply = ask(server, SMOL, url_of(encoded(image)), question, 40)
        assert sum(server.metric("vllm:spec_decode_num_accepted_tokens_total")) > 0
        assert set(server.steps()) == {"replayed", "eager_prefill"}
    processor = AutoProcessor.from_pretrained(SMOL)
    content = [{"type": "image", "image": image}, {"type": "text", "text": question}]
    inputs = processor.apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    model = AutoModelForImageTextToText.from_pretrained(SMOL, dtype=torch.float32)
    (expected,) = model.generate(**inputs, max_new_tokens=40, do_sample=False).tolist()
    assert reply.prompt_token_ids + reply.choices[0].token_ids == expected
    assert "red" in reply.choices[0].message.content


def test_pictures_as_people_send_them_under_default_flags(zoo, tmp_path):
    target, plain = seeing(zoo, "qwen3_5"), picture(0)
    (turned := Image.Exif())[0x0112] = 6
    (see_through := plain.convert("RGBA")).putalpha(picture(1).convert("L"))
    good = [
        encoded(see_through),
        encoded(plain.convert("CMYK"), "JPEG"),
        encoded(plain, "JPEG", exif=turned),
        encoded(plain.convert("L")),
        encoded(plain, "WEBP"),
    ]
    huge = bytearray(encoded(plain))
    huge[16:24] = (50_000).to_bytes(4, "big") * 2
    huge[29:33] = zlib.crc32(huge[12:29]).to_bytes(4, "big")
    bad = [
        b"",
        b"no picture",
        encoded(plain)[:200],
        bytes(huge),
        encoded(Image.new("RGB", (900, 1))),
    ]
    (tmp_path / "a.png").write_bytes(encoded(plain))
    flags = "--speculative-config", json.dumps(drafter_of(zoo, target)[0])
    with serve(tmp_path, target.path, *flags, "--allowed-local-media-path", tmp_path) as server:
        for data in bad:
            with pytest.raises(openai.BadRequestError):
                ask(server, target.path, url_of(data), "What?", 4)
        sound = {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}
        body = {"messages": [{"role": "user", "content": [sound]}]}
        refusal = httpx.post(f"{server.url}/v1/chat/completions", json=body, timeout=60)
        assert refusal.status_code == 400 and "audio" in refusal.text

        loader = MediaConnector(allowed_local_media_path=str(tmp_path))
        options = dict(logit_bias=dict.fromkeys(SPECIAL, -100), ignore_eos=True)
        for url in (*map(url_of, good), f"file://{tmp_path}/a.png"):
            reply, image = (
                ask(server, target.path, url, "What?", 6, **options),
                loader.fetch_image(url),
            )
            looking = Looking(target, "<user>#What?<end><model>", [getattr(image, "media", image)])
            assert reply.prompt_token_ids == looking.prompt
            tokens = reply.choices[0].token_ids
            assert_sampled(
                looking.checkpoint, looking.prompt, tokens, text_only(6), exact=EXACT_BY_DEFAULT
            )
