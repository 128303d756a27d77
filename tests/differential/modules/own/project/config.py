import argparse
import collections
import contextvars
import dataclasses
import functools
import os
import random
import sqlite3
import threading

LR = 1
NAME = "base"
RANK = os.environ.get("RANK", "the notebook")
OPTS = {"a": 1, "nested": {"depth": 1}, "rank": RANK}
LAYERS = [1, 2]
STEPS = collections.OrderedDict(norm=1, crop=2)
TAGS = {"old"}
PAIR = (1, [2])
LARGE = list(range(5000))
args = argparse.Namespace(epochs=1)
rng = random.Random(0)
guard = threading.Lock()
_connection = _preferences = None
stage = contextvars.ContextVar("stage", default="train")


@dataclasses.dataclass
class Settings:
    batch: int = 1
    extras: dict = dataclasses.field(default_factory=dict)


class Slotted:
    __slots__ = ("size",)

    def __init__(self):
        self.size = 1


class Defaults:
    dropout = 0.1

    @classmethod
    def choose(cls, dropout):
        cls.dropout = dropout

    def describe(self):
        return "plain"


settings, slotted = Settings(), Slotted()


def set_lr(value):
    global LR
    LR = value


def scaled(x, factor=2):
    return x * factor * LR


def guarding(function):
    def guarded():
        with guard:
            return function()

    return guarded


def connection():
    global _connection
    if _connection is None:
        _connection = sqlite3.connect(":memory:")
    return _connection


def preferences():
    global _preferences
    if _preferences is None:
        _preferences = {"lr": 1}
    return _preferences


def _counter():
    count = 0

    def next_number():
        nonlocal count
        count += 1
        return count

    return next_number


next_number = _counter()


@functools.singledispatch
def show(value):
    return "anything"
