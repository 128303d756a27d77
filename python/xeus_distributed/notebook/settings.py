"""The options that a cell's ranks run under. In a group, the options of earlier cells still hold."""

from __future__ import annotations

from dataclasses import dataclass, field

from .. import _core


@dataclass(frozen=True)
class Settings:
    nprocs: int | None = None
    init: str = ""
    args: list[str] | None = None
    env: dict[str, str] = field(default_factory=dict, repr=False)
    env_stand_ins: dict[str, str | None] = field(default_factory=dict)
    """For each variable that may be a secret, the NAME=VALUE that may be shown."""
    restarts: int = 0

    def then(self, options: _core.Options) -> Settings:
        """The settings after a further cell with these options."""
        args = options.args if self.args is None or "args" in options.given else self.args
        env, stand_ins = self.env | options.env, self.env_stand_ins | options.env_stand_ins
        return Settings(
            self.nprocs or options.nprocs, options.init or self.init, args, env, stand_ins, options.restarts
        )
