"""Advances jobs on transformers' continuous batching, where they join and leave a batch while it runs."""

import math
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig

from ftswift.generation.jobs import Job
from ftswift.generation.prefill import has_plain_attention
from ftswift.models.introspection import unwrap_peft
from ftswift.utils.compat import continuous_batching_keeps_attention
from ftswift.utils.errors import FtswiftError

PAGE_TOKENS = 256
PAGES_PER_JOB = 3
"""The cache has this many for each place in the batch. A long request takes those of several."""
PREFILL_TOKENS = 256
"""A prompt is read in chunks of this size, so that it holds up the running requests only briefly."""
LOGITS_SETTINGS = (
    *("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias", "no_repeat_ngram_size"),
    *("min_length", "min_new_tokens", "forced_bos_token_id", "forced_eos_token_id"),
)


class ContinuousBatchingError(FtswiftError):
    """transformers' generation loop failed. The jobs keep their tokens, and can go on elsewhere."""


def takes_continuous_batching(model: Any) -> bool:
    """Tells whether the model answers under continuous batching as it does under `generate`."""
    settings = model.generation_config
    is_on_one_device = len({parameter.device for parameter in model.parameters()}) == 1
    edits_logits = any(getattr(settings, name) for name in LOGITS_SETTINGS)
    return (
        continuous_batching_keeps_attention() and has_plain_attention(model) and is_on_one_device and not edits_logits
    )


def continuous_key(job: Job) -> tuple[Any, ...] | None:
    """Returns what the jobs of one continuous batch have in common, or None if it would drop a part of the request."""
    request, sampling = job.request, job.request.sampling
    is_seeded = request.seed is not None and sampling.temperature > 0
    if is_seeded or request.logprobs or request.images or sampling.repetition_penalty != 1:
        return None
    return job.generator, *((sampling.temperature, sampling.top_k, sampling.top_p) if sampling.temperature else ())


def pages_needed(jobs: Sequence[Job]) -> int:
    """Returns the pages of cache that the jobs fill if each runs to its limit."""
    return sum(math.ceil((job.length + job.remaining) / PAGE_TOKENS) for job in jobs)


def run_continuous_batch(jobs: list[Job], max_batch_size: int, admit: Callable[[], bool]) -> None:
    """Generates for jobs with one `continuous_key`, until all are done or `admit` returns False.

    `admit` may append to `jobs`, and those that are done are removed. The cache is keyed by tokens alone, so it lives
    only as long as this call, which has one adapter.
    """
    generator, device = jobs[0].generator, jobs[0].generator.model.device
    generator.activate()
    seed = int(torch.randint(2**32, ()))
    # The manager reseeds torch.
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type), torch.no_grad():
        manager = unwrap_peft(generator.model).init_continuous_batching(
            generation_config=_generation_config(jobs[0]),
            continuous_batching_config=ContinuousBatchingConfig(
                page_size=PAGE_TOKENS,
                num_blocks=PAGES_PER_JOB * max_batch_size + 1,
                max_batch_tokens=PREFILL_TOKENS + max_batch_size,
                safety_margin=0.0,
                auto_switch_to_flash=False,
                seed=seed,
            ),
        )
        manager.start()
        try:
            _relay(manager, jobs, admit)
        finally:
            manager.stop(hard_stop=True)


def _generation_config(job: Job) -> Any:
    sampling = job.request.sampling
    settings = {"do_sample": True, "temperature": sampling.temperature, "top_p": sampling.top_p}
    settings |= {"top_k": max(sampling.top_k, 0)}
    return GenerationConfig(eos_token_id=job.generator.stop_ids or -1, **settings if sampling.temperature else {})


def _relay(manager: Any, jobs: list[Job], admit: Callable[[], bool]) -> None:
    """Passes new and cancelled jobs to the manager, and its tokens to the jobs."""
    names = map(str, count())
    running: dict[str, tuple[Job, int]] = {}
    while admit() and jobs:
        started = {job for job, _ in running.values()}
        for job in (job for job in jobs if job not in started):
            running[name := next(names)] = job, len(job.ids)
            manager.add_request(list(job.continued().prompt_ids), name, max_new_tokens=job.remaining, streaming=True)
        if (result := manager.get_result(timeout=0.05)) is None:
            if not manager.is_running():
                raise ContinuousBatchingError("its thread has stopped")
        elif result.error:
            raise ContinuousBatchingError(result.error)
        elif result.request_id in running:
            job, before = running[result.request_id]
            for token in result.generated_tokens[len(job.ids) - before :]:
                if not job.is_done:
                    job.add(token)
        for name in [name for name, (job, _) in running.items() if job.is_done]:
            jobs.remove(running.pop(name)[0])
            manager.cancel_request(name)
