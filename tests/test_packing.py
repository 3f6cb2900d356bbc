"""The tuned path's pieces, each against the textbook version."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tiny
from ftswift.fast import kernels, packing
from ftswift.fast.budget import choose_token_budget
from ftswift.fast.loss import chunked_cross_entropy
from ftswift.fast.planning import Limits, cut_packed

# Few distinct runs of tokens, so that rows share prefixes of every length.
ROWS = st.lists(
    st.lists(st.sampled_from([[1] * 5, [2] * 4, [3], [1, 2]]), min_size=2, max_size=5).map(lambda runs: sum(runs, [])),  # noqa: RUF017
    min_size=1,
    max_size=7,
)
UNLIMITED = Limits(10**6, 10**6)


def all_labelled(rows):
    return tiny.padded([{"input_ids": row, "labels": row} for row in rows])


def textbook_attention(query, key, value, layout, scoring):
    """Each row alone. A shared slot gets the same result from every row that has it."""
    output = torch.zeros_like(query)
    for segment in layout.segments:
        q, k, v = (tensor[:, :, segment.path] for tensor in (query, key, value))
        scores = q @ k.repeat_interleave(2, 1).mT * scoring.scale
        if scoring.softcap:
            scores = scoring.softcap * torch.tanh(scores / scoring.softcap)
        visible = torch.ones(len(segment.path), len(segment.path)).tril().triu(1 - (scoring.window or 10**6))
        result = scores.masked_fill(visible == 0, -torch.inf).softmax(-1) @ v.repeat_interleave(2, 1)
        output = output.index_copy(2, segment.path, result)
    return output


def attention_inputs(rows):
    (part,) = cut_packed(all_labelled(rows), UNLIMITED)
    generator = torch.Generator().manual_seed(0)
    return part.layout, [torch.randn(1, heads, part.tokens, 16, generator=generator) for heads in (4, 2, 2)]


@pytest.mark.parametrize("extra", [{}, {"window": 3}, {"softcap": 1.0}], ids=str)
@pytest.mark.parametrize("kernel", [kernels.by_strip, kernels.by_row])
@given(rows=ROWS)
def test_kernels_match_attention_on_each_row_alone(kernel, extra, rows):
    layout, inputs = attention_inputs(rows)
    inputs = [tensor.requires_grad_() for tensor in inputs]
    scoring = kernels.Scoring(scale=0.3, **extra)

    outputs = [attend(*inputs, layout, scoring) for attend in (kernel, textbook_attention)]
    gradients = [torch.autograd.grad(output.sin().sum(), inputs) for output in outputs]

    torch.testing.assert_close(outputs[0], outputs[1], rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(gradients[0], gradients[1], rtol=1e-4, atol=1e-5)


def test_rows_and_prefixes_that_span_several_strips():
    trunk, branch = [1] * (2 * packing.STRIP_KEYS), [2] * (3 * packing.STRIP_KEYS)
    layout, inputs = attention_inputs([[*trunk, 3, 3], trunk + branch, trunk + branch[:9] + [4] * 30, [5] * 9])
    inputs, scoring = [tensor.requires_grad_() for tensor in inputs], kernels.Scoring(scale=0.3)

    outputs = [attend(*inputs, layout, scoring) for attend in (kernels.by_strip, textbook_attention)]
    gradients = [torch.autograd.grad(output.sin().sum(), inputs) for output in outputs]

    assert max(strip.keys.stop - strip.keys.start for strip in layout.strips) < len(trunk)
    torch.testing.assert_close([outputs[0], gradients[0]], [outputs[1], gradients[1]], rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("extra", [{}, {"softcap": 1.0}], ids=str)
def test_the_flex_kernels_mask_matches_each_row_alone(extra):
    """Forward only, uncompiled: on a CPU torch has no backward pass for it."""
    layout, inputs = attention_inputs([row["input_ids"] for row in tiny.token_rows(prefix=14)])
    scoring = kernels.Scoring(scale=0.3, **extra)

    torch.testing.assert_close(kernels.flex(*inputs, layout, scoring), textbook_attention(*inputs, layout, scoring))


@pytest.mark.parametrize("kernel", [kernels.by_strip, kernels.by_row])
def test_changing_one_row_leaves_its_neighbours_unchanged(kernel):
    layout, inputs = attention_inputs([row["input_ids"] for row in tiny.token_rows(prefix=14)])
    changed_row = layout.segments[-2]
    own = torch.zeros(inputs[0].shape[2], dtype=torch.bool)
    own[changed_row.start : changed_row.stop] = True

    before = kernel(*inputs, layout, kernels.Scoring(scale=0.3))
    after = kernel(*(tensor + own[:, None] for tensor in inputs), layout, kernels.Scoring(scale=0.3))

    assert torch.equal(after[:, :, ~own], before[:, :, ~own])
    assert not torch.equal(after[:, :, own], before[:, :, own])


@given(rows=ROWS, budget=st.integers(1, 60), target=st.integers(1, 60))
def test_a_cut_keeps_every_label_with_its_own_context_and_within_the_budget(rows, budget, target):
    found = []
    for part in cut_packed(all_labelled(rows), Limits(budget, target)):
        assert part.tokens <= budget or len(set(part.label_rows.tolist())) == 1
        ids, until = part.inputs["input_ids"][0], part.layout.visible_until
        for slot, label in zip(part.label_slots.tolist(), part.targets.tolist(), strict=True):
            context = [earlier for earlier in range(slot + 1) if slot < until[earlier]]
            assert part.inputs["position_ids"][0, context].tolist() == list(range(len(context)))
            found.append([*ids[context].tolist(), label])

    assert sorted(found) == sorted(row[:end] for row in rows for end in range(2, len(row) + 1))


def test_a_long_prefix_is_not_repeated_just_to_reach_the_target_size():
    rows = [[7] * 600 + [20 + index] * 30 for index in range(16)]

    assert [part.tokens for part in cut_packed(all_labelled(rows), Limits(4096, 512))] == [600 + 16 * 29]


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("chunk_rows", [1, 7, 100])
def test_the_chunked_loss_matches_torch(chunk_rows, smoothing):
    torch.manual_seed(0)
    head, hidden = torch.nn.Linear(8, 5), torch.randn(30, 8, requires_grad=True)
    targets, leaves, sizes = torch.randint(5, (30,)), [hidden, *head.parameters()], []
    expected = torch.nn.functional.cross_entropy(head(hidden), targets, label_smoothing=smoothing)
    hits = (head(hidden).argmax(-1) == targets).sum()
    head.register_forward_hook(lambda module, inputs, output: sizes.append(len(output)))

    loss = chunked_cross_entropy(
        hidden, targets, head, parameters=leaves[1:], smoothing=smoothing, chunk_rows=chunk_rows
    )

    torch.testing.assert_close(loss.total / 30, expected)
    torch.testing.assert_close(torch.autograd.grad(loss.total / 30, leaves), torch.autograd.grad(expected, leaves))
    assert loss.correct == hits
    assert max(sizes) <= chunk_rows
    assert sum(sizes) == 30


def test_what_a_budgets_worth_of_tokens_keeps_fits_in_the_memory_given():
    model, free = tiny.model("llama", num_hidden_layers=8), 16 * 2**20
    model.set_attn_implementation("sdpa")
    budget = choose_token_budget(model, free, recomputes=False, all_logits=False)
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        model.model(torch.randint(tiny.VOCABULARY, (budget // 64, 64)), use_cache=False)

    assert free / 8 < sum(kept.values()) < free
    assert choose_token_budget(model, free, recomputes=True, all_logits=False) > budget
