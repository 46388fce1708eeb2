import json

import pytest

OPTIONAL = ("bitsandbytes", "datasets", "diffusers", "hydra")
"""The oldest environment does without them."""
LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 4096,
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2**17,
}


@pytest.fixture
def dry(session, write, tmp_path):
    """Dry-runs a source as train.py, checks that no file has changed, and returns the report's `run`."""

    def files():
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}

    def run(source, *arguments, status="ok", target="a100", **options):
        write(source, "train.py")
        before = files()
        found = session.run(["train.py", *arguments], tmp_path, target, **options).to_dict()["run"]
        for name in OPTIONAL:
            if name in found["output"] and found["error"]:
                pytest.importorskip(name)
        assert found["status"] == status, (found["error"], found["output"][-3000:])
        assert files() == before
        assert all(name.startswith("triton::") for name in found["uncounted"])
        kinds = {stage["kind"]: stage for stage in reversed(found["stages"])}
        notes = " ".join(each["message"] for each in found["assumptions"])
        return {**found, **kinds, "notes": notes, "verdict": (found["memory"]["fit"] or {}).get("verdict")}

    return run


@pytest.fixture
def llama(write):
    """Writes the config of a small model into the folder `llama`."""

    def write_config(**changes):
        write(json.dumps(LLAMA | changes), "llama/config.json")

    write_config()
    return write_config
