from . import config
from .config import LR

DOUBLE = 2 * config.LR


def rates(rate=LR):
    return LR, DOUBLE, rate, config.LR
