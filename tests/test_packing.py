"""The tuned path's pieces, each against the textbook version."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tiny
from ftswift.fast import packing
from ftswift.fast.batching import TokenLimits, split_packed
from ftswift.fast.kernels import attention_varlen
from ftswift.fast.kernels.attention import EAGER_ATTENTION, PER_ROW, AttentionParams
from ftswift.fast.kernels.attention_cpu import BLOCKWISE
from ftswift.fast.kernels.attention_flex import BLOCK, FLEX, block_mask
from ftswift.fast.kernels.attention_varlen import VARLEN
from ftswift.fast.loss import chunked_cross_entropy

# Few distinct runs of tokens, so that rows share prefixes of every length.
ROWS = st.lists(
    st.lists(st.sampled_from([[1] * 5, [2] * 4, [3], [1, 2]]), min_size=2, max_size=5).map(lambda runs: sum(runs, [])),  # noqa: RUF017
    min_size=1,
    max_size=7,
)
UNLIMITED = TokenLimits(10**6, 10**6)


def all_labelled(rows):
    return tiny.padded([{"input_ids": row, "labels": row} for row in rows])


def causal_attention(q, k, v, scale, window=None, softcap=None):
    """The queries are the last of the row that the keys make."""
    scores = torch.einsum("qhd,khd->hqk", q, k.repeat_interleave(2, 1)) * scale
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    visible = torch.ones(len(k), len(k)).tril().triu(1 - (window or 10**6))[-len(q) :]
    weights = scores.masked_fill(visible == 0, -torch.inf).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights, v.repeat_interleave(2, 1))


def each_row_alone(query, key, value, layout, params):
    """A shared slot gets the same result from every row that has it."""
    output = torch.zeros_like(query)
    for segment in layout.segments:
        row = (tensor[segment.path] for tensor in (query, key, value))
        output = output.index_copy(0, segment.path, causal_attention(*row, params.scale, params.window, params.softcap))
    return output


def attention_inputs(rows):
    (part,) = split_packed(all_labelled(rows), UNLIMITED)
    generator = torch.Generator().manual_seed(0)
    return part.layout, [torch.randn(part.tokens, heads, 16, generator=generator) for heads in (4, 2, 2)]


def assert_matches_each_row_alone(kernel, rows, params):
    layout, inputs = attention_inputs(rows)
    inputs = [tensor.requires_grad_() for tensor in inputs]

    outputs = [attend(*inputs, layout, params) for attend in (kernel.attend, each_row_alone)]
    gradients = [torch.autograd.grad(output.sin().sum(), inputs) for output in outputs]

    torch.testing.assert_close([outputs[0], gradients[0]], [outputs[1], gradients[1]], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("kernel", "extra"),
    [
        (BLOCKWISE, {}),
        *((k, extra) for k in (PER_ROW, EAGER_ATTENTION) for extra in ({}, {"window": 3}, {"softcap": 1.0})),
    ],
    ids=lambda value: getattr(value, "name", str(value)),
)
@given(rows=ROWS)
def test_kernels_match_attention_on_each_row_alone(kernel, extra, rows):
    assert_matches_each_row_alone(kernel, rows, AttentionParams(scale=0.3, **extra))


def long_tree(block):
    trunk, branch = [1] * (2 * block), [2] * (3 * block)
    return [[*trunk, 3, 3], trunk + branch, trunk + branch[:9] + [4] * 30, [5] * 9]


def test_rows_and_prefixes_that_span_several_blocks_of_keys():
    rows = long_tree(packing.BLOCK_KEYS)
    blocks = attention_inputs(rows)[0].kv_blocks

    assert max(block.keys.stop - block.keys.start for block in blocks) < 2 * packing.BLOCK_KEYS
    assert_matches_each_row_alone(BLOCKWISE, rows, AttentionParams(scale=0.3))


@pytest.fixture(scope="module")
def flash_attention_on_cpu():
    """What FlashAttention documents for rows of varying length, behind torch's own operators and their schemas."""

    def attention(q_offsets, k_offsets, longest_q, longest_k, dropout, causal, *_, scale, **window):
        assert causal
        assert not dropout
        assert window.get("window_size_right") in (None, 0)
        assert q_offsets.dtype == k_offsets.dtype == torch.int32
        assert q_offsets.diff().max() <= longest_q
        assert k_offsets.diff().max() <= longest_k
        sizes = [offsets.diff().tolist() for offsets in (q_offsets, k_offsets, k_offsets)]
        width = window["window_size_left"] + 1 if window else None

        def attend(*inputs):
            rows = zip(*(tensor.split(size) for tensor, size in zip(inputs, sizes, strict=True)), strict=True)
            return torch.cat([causal_attention(*row, scale, width) for row in rows])

        return attend

    def forward(q, k, v, *rest, **keywords):
        return attention(*rest, **keywords)(q, k, v), *(torch.zeros(1) for _ in range(4))

    def backward(grad, q, k, v, output, logsumexp, *rest, **keywords):
        return torch.func.vjp(attention(*rest, **keywords), q, k, v)[1](grad)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield


@pytest.mark.usefixtures("flash_attention_on_cpu")
@pytest.mark.parametrize("extra", [{}, {"window": 3}], ids=str)
@given(rows=ROWS)
def test_the_varlen_kernel_gives_flash_attention_each_rows_queries_and_whole_path(extra, rows):
    assert_matches_each_row_alone(VARLEN, rows, AttentionParams(scale=0.3, **extra))


def test_torch_accepts_the_varlen_kernels_shapes_and_it_keeps_no_gathered_keys(monkeypatch):
    monkeypatch.setattr(attention_varlen, "has_flash_attention", lambda device: True)
    layout, inputs = attention_inputs(long_tree(BLOCK))
    inputs, kept = [tensor.to("meta", torch.bfloat16).requires_grad_() for tensor in inputs], []
    params = AttentionParams(scale=0.3, window=50)

    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        output = VARLEN.for_inputs(inputs[0], inputs[2], params).attend(*inputs, layout, params)
    gradients = torch.autograd.grad(output.sum(), inputs)

    assert [each.shape for each in (output, *gradients)] == [each.shape for each in (inputs[0], *inputs)]
    assert max(size for tensor in kept for size in tensor.shape) == layout.tokens < len(layout.paths)
    assert VARLEN.for_inputs(inputs[0], inputs[2], AttentionParams(scale=0.3, softcap=1.0)) is FLEX
    assert VARLEN.for_inputs(inputs[0].float(), inputs[2].float(), params) is FLEX


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("extra", [{}, {"softcap": 1.0, "window": 5}], ids=str)
def test_the_flex_kernel_matches_each_row_alone(extra):
    """Forward only, uncompiled: on a CPU torch has no backward pass for it."""
    layout, inputs = attention_inputs([row["input_ids"] for row in tiny.token_rows(prefix=14)])
    params = AttentionParams(scale=0.3, **extra)

    torch.testing.assert_close(FLEX.attend(*inputs, layout, params), each_row_alone(*inputs, layout, params))


@pytest.mark.parametrize("window", [None, 3, BLOCK + 40, 3 * BLOCK])
def test_flex_skips_only_hidden_blocks_and_masks_all_but_wholly_visible_ones(window):
    """Uncompiled flex reads the mask's function alone. The compiled kernel reads these lists."""
    layout = attention_inputs(long_tree(BLOCK))[0]
    mask = block_mask(layout, window, torch.device("cpu"))
    blocks = mask.kv_indices.shape[-1]
    visible = torch.eye(blocks * BLOCK, dtype=torch.bool)
    for path in (segment.path for segment in layout.segments):
        visible[path[:, None], path] = torch.ones(len(path), len(path)).tril().triu(1 - (window or 10**6)).bool()
    by_block = visible.view(blocks, BLOCK, blocks, BLOCK).transpose(1, 2).flatten(2)

    def listed(counts, indices):
        is_counted = torch.arange(blocks) < counts[0, 0, :, None]
        return torch.zeros(blocks, blocks, dtype=torch.bool).scatter(1, indices[0, 0].long(), is_counted)

    masked, whole = listed(mask.kv_num_blocks, mask.kv_indices), listed(mask.full_kv_num_blocks, mask.full_kv_indices)
    slots = torch.arange(blocks * BLOCK)
    assert torch.equal(mask.mask_mod(0, 0, slots[:, None], slots), visible)
    assert torch.equal(whole, by_block.all(2))
    assert ((masked ^ whole) >= by_block.any(2)).all()
    assert (masked | whole).sum() <= by_block.any(2).sum() + 3


@pytest.mark.parametrize("kernel", [BLOCKWISE, PER_ROW], ids=lambda kernel: kernel.name)
def test_changing_one_row_leaves_its_neighbours_unchanged(kernel):
    layout, inputs = attention_inputs([row["input_ids"] for row in tiny.token_rows(prefix=14)])
    changed_row = layout.segments[-2]
    own = torch.zeros(layout.tokens, dtype=torch.bool)
    own[changed_row.start : changed_row.stop] = True

    before = kernel.attend(*inputs, layout, AttentionParams(scale=0.3))
    after = kernel.attend(*(tensor + own[:, None, None] for tensor in inputs), layout, AttentionParams(scale=0.3))

    assert torch.equal(after[~own], before[~own])
    assert not torch.equal(after[own], before[own])


@given(rows=ROWS, budget=st.integers(1, 60), target=st.integers(1, 60))
def test_micro_batching_keeps_every_label_with_its_own_context_and_within_the_budget(rows, budget, target):
    found = []
    for part in split_packed(all_labelled(rows), TokenLimits(budget, target)):
        assert part.tokens <= budget or len(set(part.label_rows.tolist())) == 1
        ids, until = part.inputs["input_ids"][0], part.layout.visible_until
        for slot, label in zip(part.label_slots.tolist(), part.targets.tolist(), strict=True):
            context = [earlier for earlier in range(slot + 1) if slot < until[earlier]]
            assert part.inputs["position_ids"][0, context].tolist() == list(range(len(context)))
            found.append([*ids[context].tolist(), label])

    assert sorted(found) == sorted(row[:end] for row in rows for end in range(2, len(row) + 1))


def test_a_long_prefix_is_not_repeated_just_to_reach_the_target_size():
    rows = [[7] * 600 + [20 + index] * 30 for index in range(16)]

    assert [part.tokens for part in split_packed(all_labelled(rows), TokenLimits(4096, 512))] == [600 + 16 * 29]


def test_a_kernel_that_copies_a_prefixs_keys_gets_no_more_than_it_can_hold():
    rows = [[7] * 600 + [20 + index] * 3 for index in range(64)]

    parts = split_packed(all_labelled(rows), TokenLimits(1024, 1024, keys_per_token=8))

    assert [len(part.layout.segments) for part in parts] == [13, 13, 13, 13, 12]
    assert max(len(part.layout.paths) for part in parts) <= 8 * 1024


def test_in_fp16_the_gradient_of_well_learnt_labels_does_not_underflow():
    torch.manual_seed(0)
    hidden = torch.eye(4).half().requires_grad_()
    head = torch.nn.Linear(4, 30000, bias=False).half().requires_grad_(False)
    head.weight.fill_(-9).fill_diagonal_(9.5)  # the other tokens have 1e-8 each, and 3e-4 together
    targets, scale = torch.arange(4), 2.0**14
    exact = torch.nn.functional.cross_entropy(hidden.float() @ head.weight.float().T, targets, reduction="sum")

    loss = chunked_cross_entropy(hidden, targets, head, parameters=[], smoothing=0.0, chunk_rows=12, in_fp16=True)

    gradient, expected = (torch.autograd.grad(total * scale, hidden)[0].float() for total in (loss.total, exact))
    assert (gradient - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize(("smoothing", "in_fp16"), [(0.0, False), (0.1, False), (0.1, True)])
@pytest.mark.parametrize("chunk_rows", [1, 7, 100])
def test_the_chunked_loss_matches_torch(chunk_rows, smoothing, in_fp16):
    torch.manual_seed(0)
    head, hidden = torch.nn.Linear(8, 5), torch.randn(30, 8, requires_grad=True)
    targets, leaves, sizes = torch.randint(5, (30,)), [hidden, *head.parameters()], []
    expected = torch.nn.functional.cross_entropy(head(hidden), targets, label_smoothing=smoothing)
    hits = (head(hidden).argmax(-1) == targets).sum()
    head.register_forward_hook(lambda module, inputs, output: sizes.append(len(output)))

    loss = chunked_cross_entropy(
        hidden, targets, head, parameters=leaves[1:], smoothing=smoothing, chunk_rows=chunk_rows, in_fp16=in_fp16
    )

    torch.testing.assert_close(loss.total / 30, expected)
    torch.testing.assert_close(torch.autograd.grad(loss.total / 30, leaves), torch.autograd.grad(expected, leaves))
    assert loss.correct == hits
    assert max(sizes) <= chunk_rows
    assert sum(sizes) == 30 * (1 + in_fp16)
