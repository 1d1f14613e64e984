"""Chains for the sampler's tests. Run as a script, it stores what llama.cpp's stages make of them.

Run: python -m tests.references.sampler PATH_TO_LIBLLAMA (build 9222 has these signatures)
"""

import ctypes
import sys
import tarfile
import tempfile
from ctypes import c_bool, c_char_p, c_float, c_int32, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np

from tests.converted import archive
from tests.tiny.families import llama3

STORED = Path(__file__).with_name("sampler.npz")
TOKENIZER, ROWS, STEPS = llama3().tokenizer, 8, 12
VOCABULARY = TOKENIZER.get_vocab_size()
# Each is stages in order, with their parameters in the order that llama.cpp's functions take.
PENALTIES = (
    "penalties",
    {"repeat_last_n": 20, "repeat_penalty": 1.3, "frequency_penalty": 0.2, "presence_penalty": 0.4},
)
DRY = (
    "dry",
    {"dry_multiplier": 0.8, "dry_base": 1.75, "dry_allowed_length": 2, "dry_penalty_last_n": 50},
)
XTC = ("xtc", {"xtc_probability": 1.0, "xtc_threshold": 0.05, "min_keep": 0})
HOT = ("temperature", {"temperature": 1.7, "dynatemp_range": 0.0, "dynatemp_exponent": 1.0})
CHAINS = {
    "logit_bias": [("logit_bias", {"logit_bias": [(7, 2.5), (9, -np.inf)]})],
    "penalties": [PENALTIES],
    "dry": [DRY],
    "top_n_sigma": [("top_n_sigma", {"top_n_sigma": 1.5})],
    "top_k": [("top_k", {"top_k": 40})],
    "xtc": [XTC],
    "xtc_min_keep": [("top_k", {"top_k": 6}), ("xtc", XTC[1] | {"min_keep": 4})],
    "temperature": [HOT],
    "greedy": [("temperature", HOT[1] | {"temperature": 0.0})],
    "dynatemp": [
        ("temperature", {"temperature": 0.4, "dynatemp_range": 0.6, "dynatemp_exponent": 1.5})
    ],
    **{
        f"{stage}_{value}_{keep}": [(stage, {name: value, "min_keep": keep})]
        for stage, name in (("typ_p", "typical_p"), ("top_p", "top_p"), ("min_p", "min_p"))
        for value, keep in ((0.1, 0), (0.9, 0), (0.3, 7))
    },
}
# No top_n_sigma before typ_p: llama.cpp's entropy is NaN once a logit is minus infinity.
_USUAL = "penalties dry top_k typ_p_0.9_0 top_p_0.9_0 min_p_0.1_0 xtc dynatemp"
CHAINS["usual"] = [stage for name in _USUAL.split() for stage in CHAINS[name]]
CHAINS["backwards"] = [HOT, *CHAINS["usual"][-2::-1], *CHAINS["top_n_sigma"]]


def logits(seed):
    """Rows from flat to peaked."""
    spreads = np.linspace(0.5, 5, ROWS)[:, None]
    return (np.random.RandomState(seed).normal(size=(ROWS, VOCABULARY)) * spreads).astype("f4")


def histories():
    """With repetitions, and with a colon, which breaks them."""
    tokens, state = [TOKENIZER.token_to_id(c) for c in "abc:"], np.random.RandomState(0)
    rows = [state.choice(tokens, 9, p=[0.35, 0.3, 0.25, 0.1]).tolist() * 7 for _ in range(ROWS)]
    return [row[: 63 - 8 * i] + row[:i] for i, row in enumerate(rows)]


class _Candidates(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("size", c_size_t), ("selected", c_int64), ("sorted", c_bool))


class _Opaque(ctypes.Structure):
    _fields_ = (("words", c_int64 * 64),)


class _LlamaCpp:
    def __init__(self, library, model):
        self._library = ctypes.CDLL(library)
        settings = self.call("model_default_params", result=_Opaque)
        model = self.call("model_load_from_file", bytes(model), settings)
        self._vocabulary = self.call("model_get_vocab", model)

    def call(self, name, *arguments, result=c_void_p):
        function = getattr(self._library, f"llama_{name}")
        function.restype = result
        kinds = {float: c_float, int: c_int64}
        value = function(*(kinds.get(type(a), lambda a: a)(a) for a in arguments))
        return c_void_p(value) if result is c_void_p else value

    def stage(self, name, values):
        arguments = list(values.values())
        if name == "logit_bias":
            pairs = np.array(values[name], "i4, f4")
            arguments = [VOCABULARY, len(pairs), pairs.tobytes()]
        elif name == "dry":
            breakers = (c_char_p * 4)(b"\n", b":", b'"', b"*")
            arguments = [self._vocabulary, 4096, *arguments, breakers, 4]
        name = {"typ_p": "typical", "temperature": "temp_ext"}.get(name, name)
        return self.call(f"sampler_init_{name}", *arguments, *[0] * (name == "xtc"))

    def apply(self, stages, row):
        """The logits by token, and the token that a last stage has drawn."""
        data = np.array([(i, logit, 0) for i, logit in enumerate(row)], "i4, f4, f4")
        candidates = _Candidates(data.ctypes.data, len(data), -1, False)
        for stage in stages:
            self.call("sampler_apply", stage, ctypes.byref(candidates))
        left = data[(candidates.data - data.ctypes.data) // data.itemsize :][: candidates.size]
        result = np.full(VOCABULARY, -np.inf, "f4")
        result[left["f0"]] = left["f1"]
        return result, left["f0"][candidates.selected]


def store(llama):
    arrays = {}
    for name, chain in CHAINS.items():
        arrays[name] = []
        for row, history in zip(logits(0), histories(), strict=True):
            stages = [llama.stage(*each) for each in chain]
            for stage in stages:
                for token in history:
                    llama.call("sampler_accept", stage, c_int32(token))
            arrays[name].append(llama.apply(stages, row)[0])
    for name, arguments in (
        ("mirostat", (VOCABULARY, 0, 3.0, 0.4, 100)),
        ("mirostat_v2", (0, 3.0, 0.4)),
    ):
        stage = llama.call(f"sampler_init_{name}", *arguments)
        steps = [llama.apply([stage], logits(step)[2]) for step in range(STEPS)]
        arrays[name] = [(np.isfinite(left).sum(), token) for left, token in steps]
    np.savez_compressed(STORED, **arrays)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, tarfile.open(archive("llama3-gguf")) as file:
        file.extractall(folder, filter="data")
        store(_LlamaCpp(sys.argv[1], Path(folder) / "model.gguf"))
