"""Print a narrow domain for `distill`: 500 questions, each about another function of Python's standard library."""

import random
from importlib import import_module
from inspect import isroutine

MODULES = """
base64 bisect calendar cmath codecs copy csv functools glob gzip hashlib heapq inspect json locale logging math operator
os os.path pickle platform random re secrets select shlex shutil signal socket statistics struct subprocess sys tempfile
textwrap threading time traceback unicodedata urllib.parse uuid warnings zlib
"""
QUESTIONS = (
    "What does `{}` do in Python?",
    "Show me how to use `{}` in Python.",
    "Explain Python's `{}`, with a short example.",
    "When would I call `{}` in a Python program?",
)

if __name__ == "__main__":
    generator = random.Random(0)
    names = [
        f"{module}.{name}"
        for module in MODULES.split()
        for name, value in sorted(vars(import_module(module)).items())
        if isroutine(value) and not name.startswith("_")
    ]
    for name in generator.sample(names, 500):
        print(generator.choice(QUESTIONS).format(name))
