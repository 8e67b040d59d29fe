"""DFlash, DFlash2 and DSpark heads in every format draft what a cache-free reference drafts."""

import copy
import re
from functools import partial
from itertools import product

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from tests.helpers.configs import configure
from tests.helpers.disaggregated import drafts_after_transfer, side
from tests.helpers.drafts import (
    assert_best_drafts,
    assert_drafts_are_drawn,
    assert_drafts_match,
    forced_acceptance,
    watch_drafts,
)
from tests.helpers.engine import (
    BLOCK,
    DEVICE,
    EXACT,
    NO_LOOKUP,
    assert_greedy,
    counters,
    drafted_by,
    engine,
    generate,
    greedy,
    logits_along,
    prompt_without_ties,
    prompts_of,
    run,
    stats_of,
    worker_of,
)
from tests.helpers.models import block_heads as heads
from tests.helpers.models.block_heads import FULL, SLIDING
from tests.helpers.models.hybrid import MROPE, hybrid_with_mtp
from tests.helpers.models.quantized import Source, mixed, modelslim
from tests.helpers.models.zoo import Checkpoint
from tests.helpers.real_files.checks import assert_recorded_drafts
from tests.helpers.real_files.heads import NEW_TOKENS
from tests.helpers.real_files.sources import FILES, recorded
from tests.helpers.traffic import Traffic
from tests.helpers.w8a8 import assert_drafts_are_best, small_engine
from vllm_npu_spec.decisions import Decisions
from vllm_npu_spec.spec_decode.adaptive import AdaptiveDrafting

slow = partial(pytest.param, marks=pytest.mark.slow)
# transformers' own bfloat16 on this target moves these sharp heads' logits by up to 1.1.
hybrid = partial(pytest.param, marks=pytest.mark.skipif(not EXACT, reason="too much rounding"))
# The longest takes two chunks, and its blocks of drafts cross the end of a page.
PROMPTS = prompts_of(1, 11, 120)
HEADS = {
    "z-lab": ("dflash", heads.z_lab),
    "z-lab-sliding": (
        "dflash",
        partial(heads.z_lab, layer_types=(SLIDING, FULL), causal=(True, False)),
    ),
    "deepspec": ("dspark", heads.deepspec),
    "deepspec-dflash": ("dspark", partial(heads.deepspec, markov_rank=0)),
    "speculators-dflash": (
        "dflash",
        partial(heads.speculators, method="dflash", from_anchor=True, non_causal=True),
    ),
    "speculators-dspark": ("dspark", partial(heads.speculators, method="dspark")),
    "z-lab-2": ("dflash", heads.z_lab_2),
    "speculators-dflash2": (
        "dflash",
        partial(heads.speculators, method="dflash2", from_anchor=True, non_causal=True),
    ),
}
SAMPLED = SamplingParams(temperature=1.3, top_p=0.9, seed=5, max_tokens=5, ignore_eos=True)


def target_of(zoo, family="llama"):
    return zoo.target(family, num_hidden_layers=3)


def with_head(zoo, target, name, k, lesson=None, **more):
    """The speculative config, and the head's reference."""
    method, make = HEADS[name]
    head = make(zoo, target, lesson=lesson) if lesson else make(zoo, target)
    return drafted_by(head, k, method, **more), partial(head.module.drafts, target.module)


def assert_sampled_drafts(llm, reference, k):
    histories = watch_drafts(llm, prompts_of(9, 3, seed=2), SAMPLED)
    states = [state for history in histories for state in history]
    assert any(drafts != reference(text, k) for text, drafts in states)
    for text, drafts in states:
        assert_drafts_are_drawn(text, drafts, partial(logits_along, reference), SAMPLED)


def with_a_part_zeroed(head):
    for name, _ in head.named_parameters():
        if "_conv." in name or "selector" in name:
            for part in product((0, 1), range(head.taps)) if "base_kernel" in name else [...]:
                flawed = copy.deepcopy(head)
                flawed.get_parameter(name).data[part] = 0
                yield flawed


@pytest.mark.parametrize(
    ("name", "family", "k", "options"),
    [
        ("z-lab", "llama", 3, {}),
        slow("deepspec", "qwen3", 3, {}),
        slow("speculators-dflash", "llama", 3, {}),
        slow("speculators-dspark", "qwen3_moe", 3, {"async_scheduling": False}),
        slow("z-lab-sliding", "mistral", 2, {}),
        slow("deepspec-dflash", "deepseek", 1, {}),
        slow("z-lab", "deepseek", 3, {"additional_config": {"npu_spec": {"fused": False}}}),
        slow("speculators-dspark", "llama", 3, {"tensor_parallel_size": 2}),
        ("z-lab-2", "llama", 3, {}),
        slow("speculators-dflash2", "qwen3", 2, {}),  # a block with fewer rows than taps
        slow("z-lab-2", "llama", 3, {"tensor_parallel_size": 2}),
    ],
)
def test_drafts_after_every_accepted_count(zoo, name, family, k, options):
    target = target_of(zoo, family)
    spec, reference = with_head(zoo, target, name, k, **forced_acceptance(k))
    with engine(target, spec, [4], max_num_batched_tokens=64, **options) as llm:
        histories = watch_drafts(llm, PROMPTS, greedy(20))
        assert_drafts_match(histories, reference, k)
        assert_sampled_drafts(llm, reference, k)
    if name == "z-lab":  # The comparison is fine enough to show a causal mask.
        flawed = copy.deepcopy(reference.func.__self__)
        flawed.causal = True, True
        assert any(flawed.drafts(target.module, text, k) != ids for text, ids in histories[1])
    if name == "z-lab-2":  # And to show the loss of any one of DFlash2's tensors, or of one tap.
        for flawed in with_a_part_zeroed(reference.func.__self__):
            assert any(flawed.drafts(target.module, text, k) != ids for text, ids in histories[1])


@pytest.mark.parametrize(
    ("name", "k"), [slow("z-lab", 3), ("deepspec", 3), slow("z-lab", 15), slow("z-lab-2", 7)]
)
def test_a_trained_head_is_accepted_in_one_replay_that_reads_nothing(zoo, monkeypatch, name, k):
    if k > 3 and not EXACT:
        pytest.skip("so long a text has near ties, after which the head has learnt nothing")
    target = target_of(zoo)
    prompt = prompt_without_ties(target)
    length = (k + 1) * (k + 2) // 2 + k + 2  # for one step with each accepted count, and another
    spec, reference = with_head(zoo, target, name, k, lesson=(prompt, length, k))
    with engine(target, spec, [1], **NO_LOOKUP) as llm:  # Its lesson sets the accepted counts.
        assert_drafts_match(watch_drafts(llm, [prompt], greedy(length)), reference, k)
        traffic = Traffic(worker_of(llm), monkeypatch)
        assert_greedy(target, [prompt], generate(llm, [prompt], greedy(length)))
    steady = traffic.steps[1:]
    assert {step.replays for step in steady} == {1}
    assert not [read for step in steady for read in step.reads]
    assert all(step.launched_ahead for step in steady)
    assert {count for step in steady for count in step.accepted or ()} == set(range(k + 1))


@pytest.mark.parametrize("name", [slow("z-lab"), slow("deepspec"), slow("z-lab-2")])
def test_rides_prefix_hits_preemption_grammars_and_the_length_limit(zoo, name):
    target, limit = target_of(zoo), 2 * BLOCK
    spec, reference = with_head(zoo, target, name, 3)
    sizes = dict(max_model_len=limit, max_num_batched_tokens=64, max_num_seqs=16)

    def assert_right(llm, prompts, params):
        histories = watch_drafts(llm, prompts, params)
        texts = [history[-1][0] for history in histories]
        outputs = [text[len(prompt) :] for text, prompt in zip(texts, prompts, strict=True)]
        assert_greedy(target, prompts, outputs)
        assert_best_drafts([[state for state in h if state[1]] for h in histories], reference, 3)

    with engine(target, spec, [16], num_gpu_blocks_override=5, **sizes) as llm:
        assert_right(llm, prompts_of(2, 4, 5, 15), greedy(3))
        (text,) = prompts_of(BLOCK + 1, seed=1)
        assert_right(llm, [text], greedy(3))
        assert_right(llm, [text, [*text[:BLOCK], 7, 8]], greedy(3))
        assert run(llm, [text], greedy(1))[0].num_cached_tokens == BLOCK
        stats = stats_of(llm)
        assert stats["prefill_replays"] == stats["prefill_steps"]

        # Each soon needs a second page, and there are four in all.
        assert_right(llm, prompts_of(*[BLOCK - 9] * 3, seed=3), greedy(12))
        (preemptions,) = (m for m in llm.get_metrics() if m.name == "vllm:num_preemptions")
        assert preemptions.value > 0

        grammar = StructuredOutputsParams(regex="[a-z]{6}")
        (result,) = run(llm, [[1, 2]], greedy(9, ignore_eos=False, structured_outputs=grammar))
        assert re.fullmatch("[a-z]{6}", result.outputs[0].text)

        prompts = prompts_of(limit - 3, seed=4)
        outputs = generate(llm, prompts, greedy(9))
        assert len(outputs[0]) == 3
        assert_greedy(target, prompts, outputs)
        assert stats_of(llm)["replays"] == stats_of(llm)["decode_steps"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["z-lab", "z-lab-2"])
def test_adaptive_drafting_keeps_the_context_while_it_drafts_nothing(zoo, monkeypatch, name):
    choices = iter([3, 0, 0, 3, 1, 0, 1, 3] * 9)
    monkeypatch.setattr(AdaptiveDrafting, "choose", lambda *args, **kwargs: next(choices))
    target, adaptive = target_of(zoo), {"npu_spec": {"adaptive": True}}
    spec, reference = with_head(zoo, target, name, 3, **forced_acceptance(3))
    with engine(target, spec, [2], additional_config=adaptive) as llm:
        histories = watch_drafts(llm, PROMPTS[:2], greedy(20))
        assert counters(llm)[1][0] > 0
    states = [state for history in histories for state in history]
    assert {len(drafts) for _, drafts in states} == {0, 1, 3}
    for k in (1, 3):
        assert_best_drafts([[state for state in states if len(state[1]) == k]], reference, k)


@pytest.mark.slow
@pytest.mark.parametrize("family", [hybrid("qwen3_5"), "glm5", "kimi_k25"])
def test_hybrid_sparse_and_wrapped_targets(zoo, family):
    target = hybrid_with_mtp(zoo, family)[0] if family == "qwen3_5" else target_of(zoo, family)
    # speculators copies the target's rope into the head, with Qwen3.5's three axes.
    rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [12, 10, 10]}
    head = heads.z_lab(zoo, target, changes={"rope_parameters": rope})
    with engine(target, drafted_by(head, 2, "dflash", **forced_acceptance(2)), [2]) as llm:
        histories = watch_drafts(llm, prompts_of(3, 20), greedy(14))
        assert stats_of(llm)["replays"] == stats_of(llm)["decode_steps"]
    assert_drafts_match(histories, partial(head.module.drafts, target.module), 2)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "k"), [hybrid("qwen3_5", 9), ("deepseek", 3)])
def test_a_markov_head_on_hybrid_and_mla_targets(zoo, family, k):
    """Ascend's recurrent operator takes 8 tokens a request, so K=9 needs the plain delta rule."""
    target = hybrid_with_mtp(zoo, family)[0] if family == "qwen3_5" else target_of(zoo, family)
    # DeepSpec copies the target's rope into the head, and trains without its partial factor.
    rope = MROPE if family == "qwen3_5" else {"rope_type": "default", "rope_theta": 10000.0}
    head = heads.deepspec(zoo, target, changes={"block_size": k, "rope_parameters": rope})
    with engine(target, drafted_by(head, k, "dspark", **forced_acceptance(k)), [2]) as llm:
        histories = watch_drafts(llm, prompts_of(3, 20), greedy(12 * k))
        assert stats_of(llm)["replays"] == stats_of(llm)["decode_steps"]
        assert {step.accepted for step in llm.steps} >= {0, 1, k}
    assert_best_drafts(histories, partial(head.module.drafts, target.module), k)


@pytest.mark.slow
@pytest.mark.skipif(not EXACT, reason="too much rounding")
def test_dflash2_on_a_hybrid_target_with_its_whole_block(zoo):
    """As the published heads are served."""
    target = hybrid_with_mtp(zoo, "qwen3_5")[0]
    spec, reference = with_head(zoo, target, "z-lab-2", 7, **forced_acceptance(7))
    with engine(target, spec, [2]) as llm:
        histories = watch_drafts(llm, prompts_of(3, 20), greedy(40))
        assert stats_of(llm)["replays"] == stats_of(llm)["decode_steps"]
    assert_best_drafts(histories, reference, 7)


@pytest.mark.slow
def test_a_replicated_markov_head_that_shares_the_targets_output_layer(zoo, monkeypatch):
    monkeypatch.setitem(heads.SHAPE, "num_attention_heads", 1)  # which two ranks cannot divide
    monkeypatch.setitem(heads.SHAPE, "num_key_value_heads", 1)
    target = target_of(zoo)
    head = heads.deepspec(zoo, target, draft_vocab=None)
    spec = drafted_by(head, 3, "dspark", draft_tensor_parallel_size=1)
    with engine(target, spec, [2], tensor_parallel_size=2) as llm:
        histories = watch_drafts(llm, prompts_of(3, 20), greedy(8))
        assert llm.llm_engine.vllm_config.speculative_config.draft_tensor_parallel_size == 1
    assert_best_drafts(histories, partial(head.module.drafts, target.module), 3)


@pytest.mark.slow
def test_a_decoder_drafts_from_the_context_that_its_prefiller_stored(zoo):
    target, (prompt,) = target_of(zoo), prompts_of(BLOCK + 9)
    spec, reference = with_head(zoo, target, "deepspec", 3)
    with (
        side(target, spec | {"num_speculative_tokens": 1}, "kv_producer") as prefiller,
        side(target, spec, "kv_consumer") as decoder,
    ):
        states = drafts_after_transfer(prefiller, decoder, target, prompt)
    assert_best_drafts([states], reference, 3)


@pytest.mark.slow
def test_a_float_head_on_a_w8a8_target(zoo):
    target = modelslim(Source(zoo, target_of(zoo, "qwen3")), mixed)
    spec, reference = with_head(zoo, target, "z-lab", 3)
    with small_engine(target, spec) as llm:
        assert_drafts_are_best(llm, reference, 3)


@pytest.mark.slow
def test_a_mask_embedding_in_a_file_of_its_own(zoo):
    target = target_of(zoo)
    spec, _ = with_head(zoo, target, "z-lab", 3)
    head, vector = heads.make(target, 7), torch.linspace(-1, 1, 128)
    torch.save(vector, f"{spec['model']}/mask_embedding.pt")
    head.embed_tokens = copy.deepcopy(target.module.model.embed_tokens)
    head.embed_tokens.weight.data[heads.MASK] = vector
    with engine(target, spec, [1]) as llm:
        histories = watch_drafts(llm, [PROMPTS[1]], greedy(4, allowed_token_ids=[5, 6]))
    assert_best_drafts(histories, partial(head.drafts, target.module), 3)


@pytest.mark.parametrize(
    "name", ["speculators-dflash", slow("speculators-dspark"), slow("speculators-dflash2")]
)
@pytest.mark.usefixtures("cached_target")
def test_a_head_that_speculators_saved(name):
    """As in `vllm serve HEAD`: the head names its target, its method and its K."""
    sizes = {"compilation_config": {"cudagraph_capture_sizes": [4]}}
    with small_engine(Checkpoint(str(FILES / name), None), **sizes, **NO_LOOKUP) as llm:
        for request in recorded(name)["requests"]:
            prompt, token = request["prompt"], request["token"]
            (history,) = watch_drafts(llm, [prompt], greedy(NEW_TOKENS, allowed_token_ids=[token]))
            by_count = {len(text) - len(prompt): drafts for text, drafts in history}
            counts = [count for count in by_count if count <= NEW_TOKENS]  # The device runs ahead.
            assert len(counts) >= 2
            for count in counts:
                assert_recorded_drafts(by_count[count], request["steps"][count - 1])
        assert stats_of(llm)["replays"] > 0


@pytest.mark.parametrize(("family", "k"), [("llama", 15), ("deepseek", 7), ("deepseek", 8)])
def test_only_mla_on_ascend_gives_up_overlap_for_a_large_k(zoo, family, k):
    spec, _ = with_head(zoo, target_of(zoo, family), "z-lab", k)
    config = configure(target_of(zoo, family), speculative_config=spec)
    assert Decisions.of(config).waits == ("npu" in DEVICE and k == 8)


@pytest.mark.slow
def test_a_deepspec_head_that_inherits_the_config_of_a_qwen3_5_with_experts(zoo):
    target = hybrid_with_mtp(zoo, "qwen3_5_moe")[0]
    inherited = {
        "model_type": "qwen3_5_moe_text",
        "mtp_num_hidden_layers": 1,
        "num_experts": 4,
        "partial_rotary_factor": MROPE["partial_rotary_factor"],
        "rope_parameters": MROPE,
    }
    head = heads.deepspec(zoo, target, changes=inherited)
    with engine(target, drafted_by(head, 3, "dspark"), [2]) as llm:
        histories = watch_drafts(llm, PROMPTS[:2], greedy(8))
    assert_best_drafts(histories, partial(head.module.drafts, target.module), 3)


def dflash_config(**changes):
    return {"dflash_config": {"mask_token_id": 258, "target_layer_ids": [0, 1]} | changes}


def dflash2_config(**changes):
    sizes = dict(conv_kernel_size=2, conv_group_size=16, selector_rank=8, selector_top_k=16)
    return dflash_config(**sizes | changes)


# As SpecForge exports it. Its script for SGLang then renames the architecture to DFlash's.
DOMINO = dflash_config(projector_type="domino") | {
    "architectures": ["DominoDraftModel"],
    "auto_map": {"AutoModel": "domino.DominoDraftModel"},
}


@pytest.mark.parametrize(
    ("method", "changes", "options"),
    [
        # vLLM looks for the first two only at the top level, and the others only inside.
        slow(
            "dspark",
            dflash_config(sample_from_anchor=False, draft_vocab_size=heads.DRAFT_VOCAB)
            | {"architectures": ["Qwen3DSparkModel"]},
            dict(draft_vocab=heads.DRAFT_VOCAB),
        ),
        slow(
            "dflash",
            dict(causal=True, use_swa=True, swa_window_size=heads.WINDOW, layer_types=None),
            dict(layer_types=(SLIDING, SLIDING), causal=(True, True)),
        ),
    ],
)
def test_a_key_is_read_inside_dflash_config_or_beside_it(zoo, method, changes, options):
    target = target_of(zoo)
    head = heads.z_lab(zoo, target, changes=changes, **options)
    with engine(target, drafted_by(head, 3, method), [2]) as llm:
        histories = watch_drafts(llm, PROMPTS[:2], greedy(8))
    assert_best_drafts(histories, partial(head.module.drafts, target.module), 3)


@pytest.mark.slow
def test_dflash2s_sizes_and_scales_are_read_beside_dflash_config(zoo):
    target, scales = target_of(zoo), (2.0, 0.5, 4.0)
    names = "input_embedding_scale", "output_multiplier", "final_logit_softcapping"
    beside = heads.DFlash2Head(128).sizes() | dict(zip(names, scales, strict=True))
    head = heads.z_lab_2(zoo, target, changes=dflash_config() | beside, scales=scales)
    with engine(target, drafted_by(head, 3, "dflash"), [2]) as llm:
        histories = watch_drafts(llm, PROMPTS[:2], greedy(8))
    assert_best_drafts(histories, partial(head.module.drafts, target.module), 3)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("deepspec", {"markov_head_type": "rnn"}, "no dspark head with markov_head_type='rnn'"),
        ("deepspec", {"mask_token_id": 259}, "no valid mask_token_id. Add"),
        ("deepspec", {"target_layer_ids": [0, 3]}, r"layer ids \[1, 4\], and the target has 3"),
        ("z-lab", dflash_config(attention_sink_bias=True), "with attention_sink_bias=True"),
        ("z-lab", dflash_config(target_layer_ids=None), "no valid target_layer_ids"),
        ("z-lab", dflash_config(projector_type="domino"), "with projector_type='domino'"),
        ("z-lab", DOMINO, "with projector_type='domino'"),
        ("deepspec", DOMINO, "DominoDraftModel"),  # vLLM's own refusal, of the method
        ("z-lab", {"vocab_size": 300}, "made for another target"),
        ("z-lab", {"architectures": ["DFlash2DraftModel"]}, "no valid conv_kernel_size"),
        ("z-lab-2", {"architectures": ["DFlashDraftModel"]}, "has DFlash2's conv_kernel_size"),
        ("z-lab-2", dflash2_config(conv_group_size=48), "must divide the hidden size of 128"),
        ("z-lab-2", dflash2_config(selector_top_k=300), "no valid selector_top_k"),
        ("z-lab-2", {"draft_vocab_size": 100}, "no DFlash2 head with draft_vocab_size=100"),
        slow("z-lab-2", {"no_rope_layers": [1, 0]}, "architecture DFlash2RicursiveDraftModel"),
    ],
)
def test_variants_and_misfits_are_refused(zoo, name, changes, message):
    method, make = HEADS[name]
    spec = drafted_by(make(zoo, target_of(zoo), changes=changes), 3, method)
    with pytest.raises(ValueError, match=message):
        configure(target_of(zoo), speculative_config=spec)


def test_an_mla_target_refuses_a_head_that_reads_its_embeddings(zoo):
    target = target_of(zoo, "deepseek")
    head = heads.z_lab(zoo, target, changes=dflash_config(target_layer_ids=[-1, 1]))
    with pytest.raises(ValueError, match="reads its target's embeddings"):
        configure(target, speculative_config=drafted_by(head, 3, "dflash"))


@pytest.mark.parametrize("draft_size", [None, 2])
def test_context_parallelism_is_refused(zoo, draft_size):
    target = target_of(zoo, "deepseek")
    spec, _ = with_head(zoo, target, "z-lab", 3, draft_decode_context_parallel_size=draft_size)
    parallel = dict(tensor_parallel_size=2, decode_context_parallel_size=2)
    with pytest.raises(ValueError, match="Drop --decode-context-parallel-size"):
        configure(target, speculative_config=spec, **parallel)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("head", "missing", "message"),
    [
        ("deepspec", "markov_w2", r"lacks model\.markov_head"),
        ("z-lab-2", "successor", r"lacks .*candidate_selector\.successor_codebook"),
        ("z-lab-2", "1.mlp_conv.base", r"lacks .*layers\.1\.mlp_conv\.base_kernel"),
    ],
)
def test_a_head_without_some_of_its_weights_is_refused(zoo, head, missing, message):
    spec, _ = with_head(zoo, target_of(zoo), head, 3)
    tensors = load_file(file := f"{spec['model']}/model.safetensors")
    save_file({name: x for name, x in tensors.items() if missing not in name}, file)
    with pytest.raises(ValueError, match=message), engine(target_of(zoo), spec):
        pass
