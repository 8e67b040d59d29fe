"""Pictures beside limits, missing towers, quantization, new weights, adapters and connectors."""

import copy
import os
from types import SimpleNamespace

import pytest
from vllm.exceptions import VLLMValidationError

from tests.helpers.adapters import adapt
from tests.helpers.disaggregated import assert_only_replays, route, side, step_until
from tests.helpers.engine import BLOCK, stats_of, worker_of
from tests.helpers.models.hybrid import HybridSource
from tests.helpers.models.quantized import modelslim
from tests.helpers.models.seeing import Looking, edited, picture, seeing
from tests.helpers.oracle import assert_sampled
from tests.helpers.pictures import assert_sees, drafter_of, seeing_engine, text_only
from tests.helpers.training import NGRAM, send, stored
from vllm_npu_spec.models.towers import tower_modules


def answer(llm, looking):
    return llm.generate(looking.request, text_only(4), use_tqdm=False)[0].outputs[0]


@pytest.mark.parametrize(
    "options", [dict(language_model_only=True), dict(limit_mm_per_prompt={"image": 0, "video": 0})]
)
def test_text_only_flags_skip_the_tower(zoo, options):
    target = seeing(zoo, "qwen3_5")
    with seeing_engine(target, drafter_of(zoo, target)[0], **options) as llm:
        worker = worker_of(llm)
        assert not [name for name, _ in worker.get_model().named_parameters() if "visual" in name]
        assert worker.runner.requests.pictures is None
        assert_sees(llm, [Looking(target, "Only text.")])
        with pytest.raises(ValueError, match="text-only"):
            answer(llm, Looking(target, "#", [picture(0)]))


def test_without_its_towers_weights_a_checkpoint_serves_text(zoo):
    whole = seeing(zoo, "qwen3_vl")
    target = edited(
        zoo, whole, lambda tensors: {k: x for k, x in tensors.items() if "visual" not in k}
    )
    with seeing_engine(target, NGRAM, limit_mm_per_prompt={"image": 1}) as llm:
        refused = answer(llm, Looking(target, "#", [picture(0)]))
        assert not refused.token_ids and "its vision tower lacks visual." in refused.stop_reason
        with pytest.raises(VLLMValidationError, match="At most 1 image"):
            answer(llm, Looking(target, "##", [picture(0)] * 2))
        assert_sees(llm, [Looking(target, "Only text.")])


def test_a_picture_that_the_encoder_fails_on_harms_no_other(zoo, monkeypatch):
    target = seeing(zoo, "qwen3_vl")
    bad, good = (Looking(target, "#" + "x" * BLOCK, [picture(0, width)]) for width in (5, 4))
    with seeing_engine(target, NGRAM) as llm:
        encoder = worker_of(llm).runner.requests.pictures.encoder
        encode = encoder.execute_mm_encoder

        def failing(inputs):
            return 1 / 0 if inputs[0][1]["image_grid_thw"].data[2] == 10 else encode(inputs)

        monkeypatch.setattr(encoder, "execute_mm_encoder", failing)
        requests = [bad.request, good.request, bad.request]
        results = llm.generate(requests, text_only(4), use_tqdm=False)
        assert [len(result.outputs[0].token_ids) for result in results] == [0, 4, 0]
        assert "Cannot encode a picture" in answer(llm, bad).stop_reason
        assert_sees(llm, [good])


def test_an_int8_text_model_beside_a_float_tower(zoo):
    source = seeing(zoo, "qwen3_5")

    def kind_of(name):
        return "W8A8_DYNAMIC" if "language_model" in name and ".mlp." in name else "FLOAT"

    quantized = modelslim(HybridSource(zoo, source, source.mtp), kind_of)
    target = SimpleNamespace(**vars(source) | vars(quantized))
    with seeing_engine(target, NGRAM) as llm:
        assert worker_of(llm).vllm_config.quant_config
        assert_sees(llm, [Looking(target, "#What?", [picture(0)])], exact=False)


def test_new_weights_encode_a_known_picture_anew(zoo):
    old, new = (seeing(zoo, "qwen3_vl", seed) for seed in (0, 1))
    with seeing_engine(old, NGRAM, enable_lora=True) as llm:

        def assert_serves(target):
            assert_sees(llm, [Looking(target, "#What?", [picture(0)])])

        assert_serves(old)
        send(llm, stored(new))
        assert_serves(new)
        send(llm, stored(old))
        llm.reset_prefix_cache()
        assert_serves(old)
        llm.sleep(1)
        assert not any(
            x.numel()
            for layer in tower_modules(worker_of(llm).get_model())
            for x in layer.parameters()
        )
        llm.wake_up()
        assert_serves(old)

        request, adapted = adapt(zoo, old, 1)
        merged = SimpleNamespace(
            **vars(old) | {"module": copy.deepcopy(adapted.module).merge_and_unload()}
        )
        looking, params = Looking(merged, "#What?", [picture(0)]), text_only(8)
        (result,) = llm.generate(looking.request, params, lora_request=request, use_tqdm=False)
        assert_sampled(
            looking.checkpoint, looking.prompt, list(result.outputs[0].token_ids), params
        )


@pytest.mark.parametrize("family", ["qwen3_5", pytest.param("gemma3", marks=pytest.mark.slow)])
def test_a_connector_moves_only_the_same_pictures_blocks(zoo, family):
    target = seeing(zoo, family)
    spec, text = drafter_of(zoo, target)[0], "y" * (BLOCK - 5) + "#What?"
    one, other, third = (Looking(target, text, [picture(seed)]) for seed in range(3))
    with (
        side(target, spec, "kv_producer", enforce_eager=True) as prefiller,
        side(target, spec, "kv_consumer") as decoder,
    ):

        def ask(server, looking, transfer, length):
            name, params = os.urandom(8).hex(), text_only(length)
            params.extra_args = {"kv_transfer_params": transfer}
            server.llm.llm_engine.add_request(name, looking.request, params)
            step_until(lambda: name in server.results, prefiller, decoder)
            return server.results[name]

        def split(prefilled, decoded):
            first, second = route(prefiller.engine_id, prefiller.env)
            offer = ask(prefiller, prefilled, first, 1).kv_transfer_params
            return ask(decoder, decoded, second(offer), 8).outputs[0]

        for each in (one, other):
            assert_sampled(
                each.checkpoint, each.prompt, list(split(each, each).token_ids), text_only(8)
            )
        assert_only_replays(stats_of(decoder.llm))
        assert split(one, third).finish_reason == "error"
