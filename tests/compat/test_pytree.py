from tensorkeep.compat.pytree import tree_leaves


def test_torch_still_walks_nested_containers_in_order():
    assert tree_leaves({"a": [1, (2, 3)], "b": None}) == [1, 2, 3, None]
