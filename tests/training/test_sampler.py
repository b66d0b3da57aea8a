import pytest

from proposal_jax.training.sampler import ExampleCache, get_shuffled_item


@pytest.mark.parametrize("reuse_count", [1, 3])
def test_example_cache_any_start_index_reuses_same_examples(reuse_count):
    created_indices = []
    cache = ExampleCache(lambda index: created_indices.append(index) or index, 6, reuse_count)
    examples = [cache[index] for index in range(120)]
    assert len(set(created_indices)) == len(created_indices)
    assert {examples.count(example) for example in range(6, 24)} == {reuse_count}
    assert examples == [ExampleCache(int, 6, reuse_count)[index] for index in range(120)]


def test_get_shuffled_item_two_epochs_are_distinct_permutations():
    items = [get_shuffled_item(range(9), index, [5]) for index in range(18)]
    assert sorted(items[:9]) == list(range(9))
    assert sorted(items[9:]) == list(range(9))
    assert items[:9] != items[9:]
