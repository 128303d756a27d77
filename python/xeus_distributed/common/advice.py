"""What to do after a failure, in a block of its own below the error."""

from __future__ import annotations

import html
import re

from .stores import running_shell

_BLOCK = "border-left:3px solid #3b8ed0;background:#3b8ed01a;padding:6px 10px;margin:4px 0"
_COMMAND = re.compile(r"(%distributed recover(?: [\w=-]+)*)|`([^`]+)`")
_waiting: set[str] = set()


def shown_apart(details: str, advice: str) -> str:
    """For an error that is being shown. Returns the details that the traceback keeps."""
    return details.removesuffix(advice) if advice and show_below_error(advice) else details


def show_below_error(advice: str) -> bool:
    """Shows the advice once the running cell has ended. Returns False where there is no front end."""
    shell = running_shell()
    if getattr(shell, "kernel", None) is None:
        return False

    def publish() -> None:
        shell.events.unregister("post_execute", publish)
        _waiting.discard(advice)
        lines = (_COMMAND.sub(r"<code>\1\2</code>", html.escape(line)) for line in advice.splitlines())
        block = f'<div class="tex2jax_ignore mathjax_ignore" style="{_BLOCK}">{"<br>".join(lines)}</div>'
        shell.display_pub.publish({"text/plain": advice.rstrip(), "text/html": block}, {"xeus_distributed": "advice"})

    # IPython renders an error once for the cell and once for its history.
    if advice not in _waiting:
        _waiting.add(advice)
        shell.events.register("post_execute", publish)
    return True
