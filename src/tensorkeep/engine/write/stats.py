"""What a save has cost."""


class Stats(dict[str, float]):
    """A dict, since trackers take nothing else. Its items can also be read as attributes."""

    def __getattr__(self, name: str) -> float:
        if name not in self:
            raise AttributeError(f"The stats of a save are {', '.join(self)}, and not {name}.")
        return self[name]
