"""The options that a cell's ranks run under. In a group, those of its earlier cells still hold."""

from __future__ import annotations

from dataclasses import dataclass, field

from .. import _core


@dataclass(frozen=True)
class Settings:
    nprocs: int | None = None
    init: str = ""
    args: list[str] | None = None
    env: dict[str, str] = field(default_factory=dict)
    restarts: int = 0

    def then(self, options: _core.Options) -> Settings:
        args = options.args if self.args is None or "args" in options.given else self.args
        return Settings(
            self.nprocs or options.nprocs, options.init or self.init, args, self.env | options.env, options.restarts
        )
