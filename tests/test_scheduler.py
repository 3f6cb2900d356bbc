"""However requests share the model, each gets the tokens that stock transformers gives it alone."""

import logging
import threading

import pytest
import torch
import transformers

import tiny
from ftswift import InputError, load_generator
from ftswift.generation.jobs import Job
from ftswift.generation.scheduler import ClosedError, Scheduler
from ftswift.utils.compat import continuous_batching_keeps_attention
from served import LONG_TEXT, chat_ids, save_adapter, stock_ids, stock_model, wait_until

pytestmark = pytest.mark.slow
needs_continuous = pytest.mark.skipif(not continuous_batching_keeps_attention(), reason="transformers is too old")

KINDS = {
    "a": {},
    "b": {"r": 2, "target_modules": ["q_proj", "v_proj"], "use_dora": True},
    "c.1": {"target_modules": ["k_proj"], "modules_to_save": ["model.norm"]},
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("base"), "llama", max_position_embeddings=1024)


@pytest.fixture(scope="module")
def adapters(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    return {name: save_adapter(base, folder / name, seed, **kind) for seed, (name, kind) in enumerate(KINDS.items())}


@pytest.fixture(scope="module")
def stock(base, adapters):
    return {name: stock_model(base, adapters.get(name)) for name in (None, *adapters)}


@pytest.fixture(scope="module")
def generator(base, adapters):
    return load_generator(model=base, adapters=adapters)


def run_staggered(generator, waves, after=6, **settings):
    """Submits each wave of requests once the first of the wave before has `after` tokens. Returns the jobs."""
    jobs, submitted = [], set()
    with Scheduler(generator, **{"max_batch_size": 8, "continuous_batching": True} | settings) as scheduler:

        def submit_next(number):
            if number + 1 < len(waves) and len(jobs[number][0].ids) >= after and number not in submitted:
                submitted.add(number)
                scheduler.submit(jobs[number + 1])

        for number, wave in enumerate(waves):
            jobs.append([Job(generator, request, lambda number=number: submit_next(number)) for request in wave])
        scheduler.submit(jobs[0])
        wait_until(lambda: all(job.is_done for wave in jobs for job in wave))
    return [job for wave in jobs for job in wave]


@pytest.fixture
def turns(caplog, monkeypatch):
    """The scheduler's log. Every turn runs out at once, so that what happens does not depend on the clock."""
    monkeypatch.setattr("ftswift.generation.scheduler.TURN_PER_PREFILL", 0)
    caplog.set_level(logging.DEBUG, "ftswift.generation.scheduler")
    return caplog


def test_a_loaded_generator_answers_for_each_adapter_as_peft_does(base, generator, stock):
    tokenizer, names = transformers.AutoTokenizer.from_pretrained(base), ["a", None, "c.1", "b", "a", None]
    prompt = chat_ids(tokenizer, tiny.chat(LONG_TEXT))
    expected = {name: stock_ids(model, prompt, 8) for name, model in stock.items()}

    completions = generator.complete([generator.request(LONG_TEXT, adapter=name, max_new_tokens=8) for name in names])

    assert len(prompt) > 256 and len(set(map(tuple, expected.values()))) == len(stock)
    assert [each.ids for each in completions] == [expected[name] for name in names]
    text, pieces = tokenizer.decode(expected["b"], skip_special_tokens=True).strip(), []
    assert generator.chat(tiny.chat(LONG_TEXT), adapter="b", max_new_tokens=8) == {"role": "assistant", "content": text}
    assert generator.stream(LONG_TEXT, pieces.append, adapter="b", max_new_tokens=8) == text == "".join(pieces)
    assert generator.generate([LONG_TEXT], adapter="b", max_new_tokens=8) == [text]


def test_loading_leaves_the_random_state_and_bad_calls_get_advice(base, generator):
    state = torch.get_rng_state()
    load_generator(model=base)
    assert torch.equal(state, torch.get_rng_state())
    for prompt, settings, advice in [
        ("?", {"adapter": "z"}, "those loaded are: a, b, c.1"),
        ("?", {"temperature": -1}, "must be at least 0"),
        (tiny.chat("?", "!"), {}, "last message must be the user's"),
    ]:
        with pytest.raises(InputError, match=advice):
            generator.chat(prompt, **settings)


def test_adapters_that_cannot_share_a_base_are_refused(base, adapters, model_folder, tmp_path):
    for number, (settings, reason) in enumerate(
        [
            ({"bias": "all"}, "changes its base's weights"),
            ({"init_lora_weights": "olora"}, "changes its base's weights"),
            ({"trainable_token_indices": [5]}, "has new tokens"),
        ]
    ):
        with pytest.raises(InputError, match=f"The adapter x {reason}.* as --ckpt_dir"):
            load_generator(adapters=adapters | {"x": save_adapter(base, tmp_path / str(number), 0, **settings)})
    with pytest.raises(InputError, match="a and x were trained with different base models"):
        load_generator(adapters=adapters | {"x": save_adapter(model_folder, tmp_path / "other", 0)})
    with pytest.raises(InputError, match="x is a full model"):
        load_generator(adapters={"x": base})


@pytest.mark.parametrize("continuous_batching", [pytest.param(True, marks=needs_continuous), False])
def test_late_requests_join_and_no_adapter_reads_anothers_cache(generator, stock, turns, continuous_batching):
    def request(adapter, ending, limit):
        return generator.request(LONG_TEXT + ending, adapter=adapter, max_new_tokens=limit)

    for adapter in ("a", "b", None):
        turns.clear()
        waves = [[request(adapter, "", 40)], [request(adapter, " sky", 30)], [request(adapter, "", 9)]]
        jobs = run_staggered(generator, waves, continuous_batching=continuous_batching)

        assert ("A continuous batch of 2." in turns.messages) == continuous_batching
        assert ("A padded batch of 3." in turns.messages) != continuous_batching
        assert max(record.levelno for record in turns.records) == logging.DEBUG
        for job in jobs:
            assert job.ids == stock_ids(stock[adapter], job.request.prompt_ids, job.request.sampling.max_new_tokens)


@needs_continuous
def test_sampled_requests_in_a_continuous_batch_keep_to_top_k(generator, stock, turns):
    request = generator.request(LONG_TEXT, adapter="a", max_new_tokens=30, temperature=3, top_k=3)

    jobs = run_staggered(generator, [[request], [request] * 3])

    assert "A continuous batch of 4." in turns.messages and len({tuple(job.ids) for job in jobs}) == 4
    for job in jobs:
        logits = stock["a"](input_ids=torch.tensor([[*request.prompt_ids, *job.ids]])).logits[0, -len(job.ids) - 1 : -1]
        assert all(token in top for token, top in zip(job.ids, logits.topk(3).indices.tolist(), strict=True))


def test_what_continuous_batching_would_drop_survives_pauses_and_mixed_batches(generator, stock, turns):
    def request(adapter, **settings):
        return generator.request(LONG_TEXT, adapter=adapter, **{"max_new_tokens": 16} | settings)

    seeded, penalized = request("a", seed=5, temperature=1.5, logprobs=True), request("a", repetition_penalty=1.6)
    stop = generator.complete([request("a", max_new_tokens=9)])[0].text[-3:]
    waves = [[seeded], [penalized, request("b"), request("a", stop_words=[stop]), request("a", seed=6, top_p=0.8)]]

    jobs = run_staggered(generator, waves)

    assert len(turns.messages) > 4 and all("padded" in message for message in turns.messages)
    assert jobs[1].ids == stock_ids(stock["a"], penalized.prompt_ids, 16, repetition_penalty=1.6)
    assert jobs[3].completion().finish_reason == "stop"
    for job in jobs:
        (alone,) = generator.complete([job.request])
        assert (job.ids, job.completion().text) == (alone.ids, alone.text)
        assert job.completion().logprobs == (alone.logprobs and pytest.approx(alone.logprobs, abs=1e-4))


@pytest.mark.parametrize("kind", ["gpt2", "gemma2", "mamba", "t5", "qwen3", "qwen3_moe", "deepseek_v3"])
def test_other_architectures_answer_as_they_do_alone(kind, tmp_path, turns):
    generator = load_generator(model=tiny.save(tmp_path, kind))
    long, short = generator.request("9" * 100, max_new_tokens=40), generator.request("sky?", max_new_tokens=40)
    loader = transformers.AutoModelForSeq2SeqLM if kind == "t5" else transformers.AutoModelForCausalLM

    for job in run_staggered(generator, [[short], [long]]):
        limit = min(40, 128 - len(job.request.prompt_ids)) if kind == "gpt2" else 40
        assert job.ids == stock_ids(loader.from_pretrained(tmp_path), job.request.prompt_ids, limit)
    assert kind != "gpt2" or 0 < limit < 30


def test_a_cancelled_job_stops_and_a_failing_one_takes_no_other_with_it(generator, stock):
    good, done = generator.request("sky?", max_new_tokens=20), threading.Event()
    bad = Job(generator, generator.request("sky?", prompt_ids=[5, tiny.VOCABULARY]))
    cancelled = Job(generator, good, lambda: len(cancelled.ids) == 3 and cancelled.cancel())
    kept = Job(generator, good, lambda: kept.is_done and done.set())

    with Scheduler(generator, 8, continuous_batching=True) as scheduler:
        scheduler.submit([bad, cancelled, kept])
        assert done.wait(60) and scheduler.load() == (0, 0)

    scheduler.submit([late := Job(generator, good)])
    assert isinstance(bad.error, IndexError) and isinstance(late.error, ClosedError)
    assert kept.ids == stock_ids(stock[None], good.prompt_ids, 20) and cancelled.ids == kept.ids[:3]
