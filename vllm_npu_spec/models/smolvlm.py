"""SmolVLM, which is an Idefics3: a Llama behind a SigLIP tower."""

from vllm.model_executor.models import idefics3

from vllm_npu_spec.models.family import Family

FAMILY = Family(
    targets={
        "Idefics3ForConditionalGeneration": idefics3.Idefics3ForConditionalGeneration,
    }
)
