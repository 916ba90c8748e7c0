"""DeepSpeed takes long to import and needs ranks, so this reads its source. `tests/integrations` runs it."""

import importlib.util
import re
from pathlib import Path

import pytest

from tensorkeep.compat import deepspeed

NAMES = {
    deepspeed.ENGINE: ["_is_gradient_accumulation_boundary", "micro_steps"],
    deepspeed._ZERO_1_2: [
        *deepspeed._CONCATENATED[deepspeed._ZERO_1_2],
        *("_hp_optimizer_states_linked", "_lazy_init_hp_params_optimizer_state", "_hp_mapping", "update_lp_params"),
    ],
    deepspeed._BF16: [
        *deepspeed._CONCATENATED[deepspeed._BF16],
        *("_hp_optimizer_states_linked", "_lazy_init_hp_params_optimizer_state", "real_dp_process_group"),
    ],
    deepspeed._FUSED: deepspeed._CONCATENATED[deepspeed._FUSED],
    deepspeed._UNFUSED: ["fp16_groups", "fp32_groups"],
    deepspeed._ZERO_3: [
        *("fp32_partitioned_groups_flat", "fp16_partitioned_groups_flat", "sub_group_to_group_id", "ds_tensor"),
        *("checkpoint_event_prologue", "checkpoint_event_epilogue", "partial_offload"),
    ],
    deepspeed._PARAMETERS_ONLY: ["partition_all_parameters"],
}


@pytest.mark.parametrize("path", NAMES)
def test_the_class_and_its_attributes_are_still_there(path):
    if (spec := importlib.util.find_spec("deepspeed")) is None:
        pytest.skip("needs DeepSpeed")
    _, *module, name = path.split(".")
    source = Path(spec.origin).parent.joinpath(*module).with_suffix(".py").read_text()

    assert re.search(rf"^class {name}\b", source, re.MULTILINE)
    assert [name for name in NAMES[path] if not re.search(rf"(\.|def ){name}\b", source)] == []
