MODELS = {}
HOOKS = []


def register(function):
    MODELS[function.__name__] = function
    return function


class Plugin:
    kinds = {}

    def __init_subclass__(cls):
        Plugin.kinds[cls.__name__] = cls
