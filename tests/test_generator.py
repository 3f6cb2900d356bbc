"""Requests complete as stock transformers would complete each alone, whatever else is in their batch."""

from collections import Counter
from datetime import datetime

import pytest
import torch

import tiny
from ftswift.arguments.inference import SamplingOptions
from ftswift.arguments.model import ModelSourceOptions
from ftswift.data.preprocessor import load_preprocessor
from ftswift.generation import prefix_attention
from ftswift.generation.generator import Generator
from ftswift.generation.prefill import can_share_prefill
from ftswift.generation.requests import Request
from ftswift.generation.sampling import SeededSampler
from ftswift.models.source import locate_model

PREFIX = torch.randint(10, 200, (300,), generator=torch.Generator().manual_seed(0)).tolist()
PROMPTS = [[*PREFIX, 11, 12, 13], [*PREFIX, 14], [*PREFIX, 11, 12, 13], [*PREFIX, 15, 16, 17, 18, 19]]


@pytest.fixture(scope="module")
def preprocessor(model_folder):
    return load_preprocessor(locate_model(ModelSourceOptions(model=str(model_folder))), "auto", date=datetime.now())


def counting_tokens(model):
    counts = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: counts.append(inputs[0].numel()))
    return counts


@pytest.mark.parametrize(("kind", "shares"), [("llama", True), ("qwen3", True), ("gemma2", False), ("mistral", False)])
@pytest.mark.parametrize("prompts", [PROMPTS, [PREFIX, PREFIX[1:], PREFIX]], ids=["a prefix", "a repeat"])
def test_greedy_tokens_and_logprobs_equal_stock_transformers(kind, shares, prompts, preprocessor):
    model, sampling = tiny.with_lora(tiny.model(kind, max_position_embeddings=512)), SamplingOptions(max_new_tokens=5)
    generator, counts = Generator(model, preprocessor, sampling, None), counting_tokens(model)

    completions = generator.complete([Request(prompt_ids=ids, sampling=sampling, logprobs=True) for ids in prompts])

    assert (sum(counts) < 2.1 * len(PREFIX)) == shares
    for prompt, completion in zip(prompts, completions, strict=True):
        alone = model.generate(input_ids=torch.tensor([prompt]), max_new_tokens=5)
        logprobs = model(input_ids=alone).logits[0, len(prompt) - 1 : -1].log_softmax(-1).amax(-1)
        assert completion.ids == alone[0, len(prompt) :].tolist()
        assert completion.logprobs == pytest.approx(logprobs.tolist(), abs=1e-4)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.05)])
@pytest.mark.parametrize("prompts", [PROMPTS * 2, [PREFIX] * 8], ids=["padded", "one prompt"])
def test_many_rows_read_their_shared_prefix_once(dtype, tolerance, prompts, preprocessor):
    model = tiny.model("llama", max_position_embeddings=512, initializer_range=0.1).to(dtype)
    model.set_attn_implementation("sdpa")
    sampling = SamplingOptions(max_new_tokens=5, temperature=1.0, top_k=0)
    generator = Generator(model, preprocessor, sampling, None)
    requests = [Request(prompt_ids=ids, sampling=sampling, seed=n, logprobs=True) for n, ids in enumerate(prompts)]

    with torch.profiler.profile(record_shapes=True) as profile:
        completions = generator.complete(requests)

    keys = [each.input_shapes[1] for each in profile.events() if each.name.endswith("flash_attention_for_cpu")]
    assert max(length for rows, _, length, _ in keys if rows == len(prompts)) < 12
    assert model.config._attn_implementation == "sdpa"
    for prompt, completion in zip(prompts, completions, strict=True):
        logits = model(input_ids=torch.tensor([prompt + completion.ids])).logits[0, len(prompt) - 1 : -1]
        expected = logits.float().log_softmax(-1)[range(len(completion.ids)), completion.ids]
        assert completion.logprobs == pytest.approx(expected.tolist(), abs=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*tiny.ARCHITECTURES, *tiny.MIXTURES])
def test_a_shared_prefill_changes_no_architectures_answers(kind, preprocessor, monkeypatch):
    monkeypatch.setattr(prefix_attention, "MIN_SAVED_KEYS", 100)
    model, sampling = tiny.model(kind), SamplingOptions(max_new_tokens=4)
    prompts = [PREFIX[:40], *(PREFIX[:40] + prompt[300:] for prompt in PROMPTS)]
    if not can_share_prefill(model):
        assert kind not in ("llama", "qwen2", "qwen3", "qwen3_moe")
        return
    generator = Generator(model, preprocessor, sampling, None)
    requests = [Request(prompt_ids=ids, sampling=sampling, logprobs=True) for ids in prompts]

    if model._supports_sdpa:
        model.set_attn_implementation("sdpa")

    for request, completion in zip(requests, generator.complete(requests), strict=True):
        (alone,) = generator.complete([request])
        assert (completion.ids, completion.logprobs) == (alone.ids, pytest.approx(alone.logprobs, abs=1e-4))


def test_a_seed_gives_the_same_sample_alone_and_in_any_batch(preprocessor):
    sampling = SamplingOptions(max_new_tokens=8, temperature=1.5, top_k=0)
    generator = Generator(tiny.model("llama", max_position_embeddings=512), preprocessor, sampling, None)
    requests = [Request(prompt_ids=ids, sampling=sampling, seed=seed) for seed, ids in enumerate(PROMPTS)]
    state = torch.get_rng_state()

    together = [each.ids for each in generator.complete(requests)]

    assert together == [generator.complete([request])[0].ids for request in requests]
    assert together[0] != together[2] and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"temperature": 1, "top_k": 0}, [0.1, 0, 0.6, 0.3]),
        ({"temperature": 0.5, "top_k": 2}, [0, 0, 0.8, 0.2]),
        ({"temperature": 1, "top_k": 0, "top_p": 0.5}, [0, 0, 1, 0]),
    ],
)
def test_tokens_are_drawn_with_their_probabilities(settings, expected):
    sampler = SeededSampler(SamplingOptions(**settings), range(4000))
    drawn = Counter(sampler(None, torch.tensor([0.1, 0, 0.6, 0.3]).log().expand(4000, -1)).argmax(1).tolist())
    assert [drawn[token] / 4000 for token in range(4)] == pytest.approx(expected, abs=0.025)
    assert drawn[1] == 0


def test_a_completion_ends_with_what_stopped_it(preprocessor):
    generator = Generator(tiny.model("llama"), preprocessor, SamplingOptions(), None)
    blue, sky = (preprocessor.tokenizer.encode(text, add_special_tokens=False) for text in ("blue.", " sky"))

    def ended(ids, **settings):
        completion = generator.completion(ids, SamplingOptions(**settings))
        return completion.ids, completion.text, completion.finish_reason

    assert ended(blue + sky) == (blue + sky, "blue. sky", "length")
    assert ended([*blue, 2, 2, 2]) == ([*blue, 2], "blue.", "stop")
    assert ended([*blue, *sky, 2], stop_words=(".",)) == (blue, "blue.", "stop")
