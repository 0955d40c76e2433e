"""Several adapters on one server, against peft and llama-server. Needs no network."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest

import reference
from programs import lanefuse, llama_server
from serving import serve
from test_adapters import ATTENTION, BOTH_ENDS, BOTH_PARAMETERS, largest_error, pefts_adapter
from test_families import F32_TOLERANCE, LLAMA_CPP_TOLERANCE, PROMPT, REPLY_TOKENS

IN_F32 = ["--device", "cpu", "--dtype", "f32", "--ctx-size", 1024, "--parallel", 8]
# The routed experts' matrices have these names too, so a pattern picks the projections.
PROJECTIONS = r".*layers\.\d+\.(self_attn|linear_attn|mlp|mlp\.shared_expert)\.\w*proj\w*"
KINDS = {
    "all": {"target_modules": PROJECTIONS},
    "attention": ATTENTION | {"rank_pattern": {"v_proj": 11}},
    "outputs": {"target_modules": ["o_proj", "out_proj"], "use_rslora": True},
    "patterns": {"target_modules": PROJECTIONS, "rank_pattern": {"o_proj": 1}, "alpha_pattern": {"k_proj": 20}},
}
# Phi's projections are fused, and in Qwen3-Next peft takes any feed-forward's names for the routed experts'.
OTHER_KINDS = {
    "phi4": {"attention": {"target_modules": ["qkv_proj"]}},
    "qwen3next": {
        "all": {"target_modules": ["in_proj_qkvz", "in_proj_ba"]},
        "patterns": {"target_modules": ["k_proj"]},
    },
}
OTHER_SHAPES = [pytest.param(shape, marks=pytest.mark.long) for shape in ("qwen35moe", "qwen3next", "phi4", "qwen2")]


def steps_of(reply):
    return [step["top_logprobs"] for step in reply["completion_probabilities"]]


def ask(server, choice, count=REPLY_TOKENS):
    body = {"prompt": PROMPT, "n_predict": count, "temperature": 0, "n_probs": 20}
    status, reply = server.call("/completion", body | choice)
    assert status == 200, reply
    return steps_of(reply)


@pytest.mark.parametrize("shape", ["llama", "qwen35", *OTHER_SHAPES])
def test_eight_clients_on_four_adapters_get_what_peft_gives(shape, tiny_model, tmp_path, record_property):
    base = tiny_model(shape, "f32")
    kinds = copy.deepcopy(KINDS | OTHER_KINDS.get(shape, {}))
    models = {name: pefts_adapter(base, tmp_path / name, options) for name, options in kinds.items()}
    files = [tmp_path / f"{name}_file.gguf" for name in kinds]
    for name, file in zip(kinds, files, strict=True):
        lanefuse("export", model=base, adapter=tmp_path / name, adapter_only=True, output=file, type="f32")
    lanefuse("export", model=base, output=tmp_path / "model.gguf", type="f32")
    adapters, worst = ",".join(map(str, [*(tmp_path / name for name in kinds), *files])), 0.0
    for model in base, tmp_path / "model.gguf":
        with serve("--model", model, "--lora", adapters, *IN_F32) as server, ThreadPoolExecutor(8) as clients:
            choices = [{"model": name} for name in [*kinds, *(file.stem for file in files)]]
            replies = list(clients.map(ask, [server] * 8, choices))
        worst = max(worst, *map(largest_error, replies, [*models.values()] * 2))
    record_property("ours", worst)
    assert worst <= F32_TOLERANCE
    bare = reference.load(base)
    assert all(largest_error(steps, bare) > 0.01 for steps in replies), "the adapters must matter"


def test_gguf_adapters_and_their_scales_mean_what_they_do_in_llama_server(tiny_model, tmp_path, record_property):
    base, file = tiny_model("llama", "f32"), tmp_path / "model.gguf"
    lanefuse("export", model=base, output=file, type="f32")
    for name in "all", "attention":
        pefts_adapter(base, tmp_path / name, KINDS[name])
        alone = {"adapter": tmp_path / name, "adapter_only": True, "output": tmp_path / f"{name}.gguf"}
        lanefuse("export", model=base, type="f32", **alone)
    flags = {"lora-scaled": f"{tmp_path / 'attention.gguf'}:0.5", "lora": tmp_path / "all.gguf"}
    words = [word for name, value in flags.items() for word in (f"--{name}", value)]
    both = [{"id": 1, "scale": -0.5}, {"id": 0, "scale": 2}]
    choices = [{}, {"lora": []}, {"lora": both}, {"lora": both[:1]}, {"lora": [{"id": 0, "scale": 0}]}]
    errors, firsts = [], set()
    with serve("--model", file, *words, *IN_F32) as ours, llama_server(file, **flags) as theirs:
        for scales in None, [{"id": 0, "scale": 0.25}]:
            if scales:
                answer = theirs.session.post(f"{theirs.address}/lora-adapters", json=scales, timeout=60).json()
                assert ours.call("/lora-adapters", scales) == (200, answer)
            listed = theirs.session.get(f"{theirs.address}/lora-adapters", timeout=60).json()
            named = [entry | {"name": name} for entry, name in zip(listed, ["attention", "all"], strict=True)]
            assert ours.call("/lora-adapters") == (200, named)
            for choice in choices:
                options = {"n_probs": 20, "grammar": 'root ::= "a"', "cache_prompt": False} | choice
                [expected], [found] = steps_of(theirs.greedy(PROMPT, 1, **options)), ask(ours, choice, 1)
                by_id = {entry["id"]: entry["logprob"] for entry in expected}
                errors += [abs(entry["logprob"] - by_id[entry["id"]]) for entry in found[:10]]
                firsts.add(round(found[0]["logprob"], 3))
    record_property("ours", max(errors))
    assert max(errors) <= LLAMA_CPP_TOLERANCE
    assert len(firsts) == 5, "each different choice must matter"


@pytest.mark.parametrize(
    ("shape", "options", "cause"),
    [("qwen3", BOTH_ENDS, "modules_to_save"), ("qwen35moe", BOTH_PARAMETERS, "target_parameters")],
)
def test_what_cannot_share_a_base_is_refused_by_name(shape, options, cause, tiny_model, tmp_path):
    base, file = tiny_model(shape, "f32"), tmp_path / "adapter.gguf"
    pefts_adapter(base, tmp_path, options)
    with pytest.raises(RuntimeError, match=f"{cause}.*--adapter"):
        lanefuse("fit", model=base, lora=tmp_path)
    if cause == "target_parameters":
        lanefuse("export", model=base, adapter=tmp_path, adapter_only=True, output=file)
        with pytest.raises(RuntimeError, match=r"_exps.*routed experts"):
            lanefuse("fit", model=base, lora=file)
