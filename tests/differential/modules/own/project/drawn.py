import random


class Model:
    def __init__(self):
        self.weight = random.random()

    def __call__(self):
        return self.weight


model = Model()
