import attrs
from omegaconf import OmegaConf

from tensorkeep.compat import configs


def test_an_omegaconf_node_still_knows_its_place():
    config = OmegaConf.create({"a": [0, {"b": 1}]})
    root, keys = configs.place_in_root(config.a[1])
    assert root is config and keys == ["a", 1]


def test_a_frozen_attrs_class_can_still_be_told():
    made = [attrs.make_class("Point", ["x"], frozen=frozen) for frozen in (True, False)]
    assert list(map(configs.is_frozen_attrs, made)) == [True, False]
