from hypothesis import given
from hypothesis import strategies as st

from hwspec.workers.static.buckets import Buckets, Shape

DEFAULT = Buckets.choose({}, max_num_seqs=8, max_tokens=512, max_model_len=4096)
sizes = st.lists(st.integers(1, 32), min_size=1, max_size=3)


def test_default_buckets_reach_the_limits_and_stay_within_the_token_budget():
    assert DEFAULT.batches == {1: (1, 4, 8), 8: (1, 4, 8), 128: (1, 4)}
    assert DEFAULT.contexts == (512, 2048, 4096)
    assert DEFAULT.logit_rows(64) == (1, 4, 8, 32, 64)


def test_given_buckets_are_sorted_and_cut_to_the_limits():
    options = {"batch_buckets": [64, 2, 2], "width_buckets": [500, 1], "context_buckets": [32]}
    assert Buckets.choose(options, 4, 50, 100) == Buckets({1: (2, 4), 50: (2,)}, (32, 100))


def test_decodes_are_not_padded_to_a_prompts_width():
    plan = DEFAULT.plan([1, 1, 100, 1], [600, 20, 100, 30])
    assert [shape for shape, _ in plan] == [Shape(1, 128, 512), Shape(4, 1, 2048)]


def test_a_long_draft_takes_narrow_rows_and_not_one_of_a_prompts_width():
    assert [shape for shape, _ in DEFAULT.plan([17], [60])] == [Shape(4, 8, 512)]
    assert [shape for shape, _ in DEFAULT.plan([33], [60])] == [Shape(1, 128, 512)]


def test_a_decode_rides_in_a_spare_row_of_the_drafts():
    assert [shape for shape, _ in DEFAULT.plan([5, 1, 3], [50, 60, 70])] == [Shape(4, 8, 512)]


@given(sizes, sizes, sizes, st.lists(st.tuples(st.integers(0, 20), st.integers(1, 20)), min_size=1, max_size=8))
def test_a_plan_computes_each_token_once_and_in_order_in_compiled_shapes(batches, widths, contexts, sequences):
    options = {"batch_buckets": batches, "width_buckets": widths, "context_buckets": contexts}
    buckets = Buckets.choose(options, max_num_seqs=8, max_tokens=32, max_model_len=40)
    query_lens, context_lens = [new for _, new in sequences], [old + new for old, new in sequences]
    cached, tokens = [old for old, _ in sequences], []
    for shape, pieces in buckets.plan(query_lens, context_lens):
        assert shape in buckets.shapes()
        assert len(pieces) <= shape.batch
        for piece in sorted(pieces):
            assert piece.width <= shape.width
            assert cached[piece.sequence] + piece.width == piece.end <= shape.context
            cached[piece.sequence] = piece.end
            tokens += range(piece.first_token, piece.first_token + piece.width)
    assert cached == context_lens
    assert sorted(tokens) == list(range(sum(query_lens)))
