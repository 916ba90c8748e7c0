"""The kinds of live object. Survey, save and restore all ask this one table what a value is."""

from collections import OrderedDict
from typing import Any

import numpy as np

from tensorkeep.compat import sharding
from tensorkeep.state.kinds.array import ArrayKind
from tensorkeep.state.kinds.config import ConfigKind
from tensorkeep.state.kinds.container import ContainerKind
from tensorkeep.state.kinds.deepspeed import DeepSpeedKind
from tensorkeep.state.kinds.exposed import ExposedKind
from tensorkeep.state.kinds.generator import GeneratorKind
from tensorkeep.state.kinds.kind import Kind
from tensorkeep.state.kinds.loader import BareLoaderKind, LoaderKind
from tensorkeep.state.kinds.megatron import ItemKind, MegatronModuleKind, ShardedStateDictKind
from tensorkeep.state.kinds.module import ModuleKind
from tensorkeep.state.kinds.noted import NotedKind
from tensorkeep.state.kinds.omega import OmegaConfKind
from tensorkeep.state.kinds.optimizer import OptimizerKind
from tensorkeep.state.kinds.per_rank import PerRankKind
from tensorkeep.state.kinds.plain import EnumKind, PlainKind
from tensorkeep.state.kinds.record import RecordKind
from tensorkeep.state.kinds.registered import RegisteredKind
from tensorkeep.state.kinds.scheduler import SchedulerKind
from tensorkeep.state.kinds.sharded import ShardedKind
from tensorkeep.state.kinds.stateful import StatefulKind
from tensorkeep.state.kinds.tensor import TensorKind
from tensorkeep.state.kinds.tokenizer import TokenizerKind
from tensorkeep.state.kinds.trainable import TrainableKind

# The first that matches counts, so a special kind stands above the general one.
KINDS: list[Kind] = [
    RegisteredKind(),
    ShardedKind(),
    TensorKind(),
    ArrayKind(),
    PerRankKind(),
    ExposedKind(),
    ConfigKind(),
    TrainableKind(),
    TokenizerKind(),
    NotedKind(),
    OmegaConfKind(),
    DeepSpeedKind(),
    ItemKind(),
    ShardedStateDictKind(),
    MegatronModuleKind(),
    ModuleKind(),
    OptimizerKind(),
    SchedulerKind(),
    LoaderKind(),
    StatefulKind(),
    BareLoaderKind(),
    GeneratorKind(),
    EnumKind(),
    RecordKind(),
    ContainerKind(),
    PlainKind(),
]

# A state has thousands of values of these exact types, and all of one type are of one kind.
_COMMON = {*sharding.PLAIN, np.ndarray, dict, OrderedDict, list, tuple, set, int, float, bool, str, bytes, type(None)}
_by_type: dict[type, Kind] = {}


def kind_of(value: Any) -> Kind:
    if kind := _by_type.get(type(value)):
        return kind
    kind = next(kind for kind in KINDS if kind.matches(value))
    if type(value) in _COMMON or isinstance(value, np.generic):
        _by_type[type(value)] = kind
    return kind
