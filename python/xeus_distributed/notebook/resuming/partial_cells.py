"""The cells that `stop_after=` has left with partial results, on which later cells may build."""

from __future__ import annotations

from ...common import stores


def _cells_so_far() -> list[str]:
    """The texts of the cells that the kernel has run, with the present one."""
    history = getattr(stores.running_shell(), "history_manager", None)
    return [] if history is None else history.input_hist_raw[1:]


class PartialCells:
    """A cell counts until it has finished, or until the notebook is run from its top, maybe with that cell edited."""

    def __init__(self) -> None:
        self._places: dict[str, int] = {}
        """By its digest, how many cells came before each."""

    def __contains__(self, cell: str) -> bool:
        return cell in self._places

    def add(self, cell: str) -> None:
        self._places[cell] = len(_cells_so_far()) - 1

    def discard(self, cell: str) -> None:
        self._places.pop(cell, None)

    def come_before(self, cell: str) -> bool:
        texts = _cells_so_far()
        for other, place in list(self._places.items()):
            # Either cell alone may be run again to import or to evaluate something.
            if 0 < place < len(texts) and {texts[0], texts[place - 1]} <= set(texts[place + 1 :]):
                del self._places[other]
        return bool(self._places.keys() - {cell})
