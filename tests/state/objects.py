"""Objects with a `state_dict()`, as code for `torch.distributed.checkpoint` has them."""

import copy

from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict


class Wrapper:
    """Gives its models' tensors, and is not strict."""

    def __init__(self, *models):
        self.models = list(models)

    def state_dict(self):
        return {key: value for model in self.models for key, value in model.state_dict().items()}

    def load_state_dict(self, state):
        self.handed = list(state)
        for model in self.models:
            model.load_state_dict(state, strict=False)


class AppState:
    def __init__(self, model, optim, flat=False):
        self.model, self.optim, self.options = model, optim, StateDictOptions(flatten_optimizer_state_dict=flat)

    def state_dict(self):
        model, optim = get_state_dict(self.model, self.optim, options=self.options)
        return {"model": model, "optim": optim}

    def load_state_dict(self, state):
        set_state_dict(
            self.model,
            self.optim,
            model_state_dict=state["model"],
            optim_state_dict=state["optim"],
            options=self.options,
        )


class Holder:
    """Its state is whatever it was last given."""

    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Updater(Holder):
    """It keeps what it is not given."""

    def load_state_dict(self, state):
        self.state = copy.copy(self.state) | state


class Loader:
    def __init__(self, dp_rank, position=0):
        self.key, self.position = f"dp_rank_{dp_rank}", position

    def state_dict(self):
        return {self.key: {"position": self.position}, "batch_size": 4}

    def load_state_dict(self, state):
        if self.key in state:
            self.position = state[self.key]["position"]
