"""Each family against transformers, peft and llama.cpp. Only the long tests need a network.

test_training.py holds their training to the Trainer's.
"""

import functools
import subprocess

import gguf
import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model

import converter
import reference
import tiny
from programs import lanefuse, llama_program, llama_server
from serving import serve

# Longer than Gemma's window, and than a chunk of the delta rule.
PROMPT = torch.randint(3, 296, (70,), generator=torch.Generator().manual_seed(0)).tolist()
REPLY_TOKENS = 12
# Of a logprob. llama.cpp takes GELU from a table in f16.
F32_TOLERANCE, LLAMA_CPP_TOLERANCE = 2e-4, 5e-3
EXPORTABLE = [*tiny.HYBRID_FAMILIES, "gemma3_plain", "gemma4_plain", "qwen2_yarn", *tiny.VARIANTS]


@pytest.fixture(scope="module")
def exported(tiny_model):
    @functools.cache
    def build(shape):
        file = tiny_model(shape, "f32").with_suffix(".gguf")
        lanefuse("export", model=tiny_model(shape, "f32"), output=file, type="f32")
        return file

    return build


def our_reply(model, *options, device="cpu", dtype="f32"):
    """For each token of the greedy reply, the likeliest ones and their logprobs."""
    caches = ["--cache-type-k", dtype, "--cache-type-v", dtype]
    with serve(
        "--model", model, "--device", device, "--dtype", dtype, "-c", 256, "-np", 1, *caches, *options
    ) as server:
        request = {"prompt": PROMPT, "n_predict": REPLY_TOKENS, "temperature": 0, "n_probs": 20}
        status, reply = server.call("/completion", request)
    assert status == 200, reply
    return [step["top_logprobs"] for step in reply["completion_probabilities"]]


def llama_cpps_reply(file, **options):
    # The server fails on a reply that is half a character. It reports the probabilities from before the grammar.
    steps = []
    with llama_server(file, **options) as server:
        for _ in range(REPLY_TOKENS):
            reply = server.greedy(PROMPT + tokens(steps), 1, n_probs=20, grammar='root ::= "a"')
            steps.append(reply["completion_probabilities"][0]["top_logprobs"])
    return steps


def tokens(steps):
    return [step[0]["id"] for step in steps]


def logprobs(model, steps):
    """What transformers gives after the prompt, and after each token of the reply but the last."""
    with torch.no_grad():
        logits = model(input_ids=torch.tensor([PROMPT + tokens(steps)[:-1]])).logits
    return logits[0, len(PROMPT) - 1 :].float().log_softmax(1)


def errors(steps, expected):
    ids, found = (torch.tensor([[entry[key] for entry in step] for step in steps]) for key in ("id", "logprob"))
    return found - expected.gather(1, ids)


@pytest.fixture
def assert_is_reply_of(record_property):
    def check(steps, model, tolerance=F32_TOLERANCE):
        expected = logprobs(model, steps)
        record_property("logprob", worst := float(errors(steps, expected).abs().max()))
        assert worst <= tolerance
        assert tokens(steps) == expected.argmax(1).tolist()
        assert len(set(tokens(steps))) > REPLY_TOKENS // 2, "a reply that is short or repeats itself shows little"

    return check


@pytest.mark.parametrize(
    "shape", [*EXPORTABLE, "qwen3moe_mixed", "qwen3_window", "qwen3moe_window", "mistral_window", "phi4_mini_short"]
)
def test_a_folder_gives_transformers_reply(shape, tiny_model, assert_is_reply_of):
    folder = tiny_model(shape, "f32")
    assert_is_reply_of(our_reply(folder), reference.load(folder))


@pytest.mark.parametrize("shape", [*tiny.HYBRID_FAMILIES, *tiny.LONG_VARIANTS])
def test_a_simulated_radeon_is_as_accurate_as_transformers_in_bf16(shape, tiny_model, record_property):
    folder = tiny_model(shape, "bf16")
    steps, model = our_reply(folder, device="sim:gfx1031", dtype="bf16"), reference.load(folder)
    exact, rounded = logprobs(model, steps), logprobs(reference.load(folder, dtype=torch.bfloat16), steps)
    # Medians, since rounding now and then changes a token's experts on either side.
    ours, theirs = float(errors(steps, exact).abs().median()), float((rounded - exact).abs().median())
    record_property("ours", ours)
    record_property("transformers'", theirs)
    assert ours <= 2 * theirs


@pytest.mark.parametrize("shape", EXPORTABLE)
def test_llama_cpp_gives_transformers_reply_from_an_export(shape, tiny_model, exported, assert_is_reply_of):
    assert_is_reply_of(llama_cpps_reply(exported(shape)), reference.load(tiny_model(shape, "f32")), LLAMA_CPP_TOLERANCE)


@pytest.mark.parametrize("shape", EXPORTABLE)
def test_an_export_gives_transformers_reply(shape, tiny_model, exported, assert_is_reply_of):
    assert_is_reply_of(our_reply(exported(shape)), reference.load(tiny_model(shape, "f32")))


@pytest.mark.parametrize("shape", tiny.LONG_VARIANTS)
def test_a_file_from_llama_cpps_converter_gives_transformers_reply(shape, tiny_model, assert_is_reply_of, tmp_path):
    folder = tiny_model(shape, "f32")
    assert_is_reply_of(our_reply(converter.convert(folder, tmp_path / "model.gguf")), reference.load(folder))


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("mistralai-Ministral-3-14B-Reasoning-2512", '[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}'),
        ("unsloth-mistral-Devstral-Small-2507", '[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}'),
        ("Mistral-Small-3.2-24B-Instruct-2506", '[TOOL_CALLS]weather[CALL_ID]000000001[ARGS]{"city": "Oslo"}'),
        (
            "mistralai-Mistral-Nemo-Instruct-2407",
            '[TOOL_CALLS][{"name": "weather", "arguments": {"city": "Oslo"}, "id": "000000001"}]',
        ),
    ],
)
def test_a_call_goes_to_the_client_and_back_into_a_real_template(name, written, tiny_model):
    template = converter.source() / f"models/templates/{name}.jinja"
    parameters = {"properties": {"city": {"const": "Oslo"}}, "required": ["city"], "additionalProperties": False}
    request = {
        "messages": [{"role": "system", "content": "Be dry."}, {"role": "user", "content": "Rain?"}],
        "tools": [{"type": "function", "function": {"name": "weather", "description": "", "parameters": parameters}}],
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "reasoning_effort": "none",
        "temperature": 0,
    }
    # The scale makes room for a long system prompt.
    model = tiny_model("mistral", "f32")
    with serve("--model", model, "--device", "cpu", "--chat-template-file", template, "--rope-scale", 2) as server:
        status, reply = server.call("/v1/chat/completions", request)
        assert status == 200, reply
        message = reply["choices"][0]["message"]
        result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "Dry"}
        request["messages"] += [message, result]
        status, rendered = server.call("/apply-template", request)
    assert status == 200, rendered
    assert "Dry" in rendered["prompt"].partition(written + tiny.END)[2], rendered
    assert rendered["prompt"].count("Be dry.") == 1, rendered


@pytest.mark.parametrize(
    ("shape", "flags"),
    [
        ("llama", {"rope-scaling": "yarn", "rope-scale": 4, "yarn-orig-ctx": 128, "yarn-beta-fast": 8}),
        ("gemma3", {"rope-freq-scale": 0.5, "rope-freq-base": 300}),
        ("qwen2_yarn", {"yarn-ext-factor": 0.5, "yarn-beta-slow": 2}),
        ("qwen2_yarn", {"rope-scaling": "none", "yarn-attn-factor": 0.9}),
    ],
)
def test_rope_flags_mean_what_llama_servers_do(shape, flags, tiny_model, exported):
    def first_logprobs(steps):
        return [entry["logprob"] for entry in steps[0]]

    words, theirs = [f"--{name}={value}" for name, value in flags.items()], llama_cpps_reply(exported(shape), **flags)
    ours = our_reply(exported(shape), *words)
    assert tokens(ours) == tokens(theirs)
    assert first_logprobs(ours) == pytest.approx(first_logprobs(theirs), abs=LLAMA_CPP_TOLERANCE)
    unchanged = logprobs(reference.load(tiny_model(shape, "f32")), ours)
    assert errors(ours, unchanged).abs().max() > 0.05, "the flags must matter"


def with_random_adapter(folder, adapter, **options):
    """The model with LoRA on every projection, which is saved into `adapter`."""
    base = reference.load(folder)
    names = [name.rpartition(".")[2] for name, _ in base.get_decoder().layers.named_modules()]
    targets = {name for name in names if "_proj" in name or name == "per_layer_input_gate"}
    if base.config.model_type == "gemma4":
        # peft cannot adapt the tower's projections of the same names.
        options["exclude_modules"] = r".*vision_tower.*"
    if base.config.model_type == "qwen3_next":
        # To peft, the bare names would mean its routed experts too.
        targets = {
            f"shared_expert.{name}" if name in ("gate_proj", "up_proj", "down_proj") else name for name in targets
        }
    torch.manual_seed(0)
    config = LoraConfig(r=4, lora_alpha=6, init_lora_weights=False, target_modules=targets, **options)
    model = get_peft_model(base, config).eval()
    model.save_pretrained(adapter)
    return model


@pytest.mark.parametrize("shape", [*tiny.HYBRID_FAMILIES, *tiny.LONG_VARIANTS])
def test_pefts_adapter_works_beside_a_model_and_merged(shape, tiny_model, exported, assert_is_reply_of, tmp_path):
    folder, adapter, merged = tiny_model(shape, "f32"), tmp_path / "adapter", tmp_path / "merged.gguf"
    model = with_random_adapter(folder, adapter)
    for original in folder, exported(shape):
        assert_is_reply_of(our_reply(original, "--adapter", adapter), model)
    lanefuse("export", model=folder, adapter=adapter, output=merged, type="f32")
    assert_is_reply_of(llama_cpps_reply(merged), model, LLAMA_CPP_TOLERANCE)


@pytest.mark.parametrize("shape", [*tiny.FAMILIES, *tiny.HYBRID_FAMILIES, *tiny.LONG_VARIANTS])
def test_llama_cpp_gives_pefts_reply_with_an_adapter_alone(shape, tiny_model, exported, assert_is_reply_of, tmp_path):
    folder, adapter = tiny_model(shape, "f32"), tmp_path / "adapter"
    # Scales that a file's one alpha cannot express.
    uneven = {"use_rslora": True, "rank_pattern": {"k_proj": 2}, "alpha_pattern": {"o_proj": 3}}
    model = with_random_adapter(folder, adapter, **(uneven if shape in ("llama", "qwen3", "qwen35") else {}))
    files = tmp_path / "from_folder.gguf", tmp_path / "from_gguf.gguf"
    for base, file in zip((folder, exported(shape)), files, strict=True):
        lanefuse("export", model=base, adapter=adapter, adapter_only=True, output=file)
    assert files[0].read_bytes() == files[1].read_bytes()
    steps = llama_cpps_reply(exported(shape), lora=files[0])
    assert_is_reply_of(steps, model, LLAMA_CPP_TOLERANCE)
    assert errors(steps, logprobs(reference.load(folder), steps)).abs().max() > 0.1, "the adapter must matter"


@pytest.mark.parametrize("shape", [*tiny.HYBRID_FAMILIES, *tiny.LONG_VARIANTS])
def test_the_merged_text_model_is_what_peft_makes_of_our_adapter(shape, tiny_model, tmp_path):
    folder, output = tiny_model(shape, "f32"), tmp_path / "output"
    data = tiny.write_rows(tmp_path / "rows.jsonl", tiny.SHORT)
    lanefuse("train", model=folder, data=data, output_dir=output, lora_r=4, max_steps=2, learning_rate=0.03)
    models = reference.load(output / "merged"), reference.load(folder, output), reference.load(folder)
    merged, adapted, base = (logprobs(model, []) for model in models)
    assert (merged - adapted).abs().max() <= F32_TOLERANCE < 0.1 < (merged - base).abs().max()


def dequantised(folder, file):
    """The Qwen3 with experts in `folder`, with the weights that gguf-py reads from its GGUF `file`."""
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}

    def values(name):
        return torch.tensor(np.array(gguf.dequantize(tensors[name].data, tensors[name].tensor_type)))

    model, names = reference.load(folder), gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3MOE, 2)
    for name, weight in model.named_parameters():
        if "experts" in name:
            parts = ["gate", "up"] if "gate_up" in name else ["down"]
            weight.data = torch.cat([values(f"blk.{name.split('.')[2]}.ffn_{part}_exps.weight") for part in parts], 1)
        else:
            weight.data = values(names.get_name(name, try_suffixes=[".weight"]))
    return model


def test_experts_of_mixed_types_are_what_gguf_py_reads(tmp_path, record_property):
    folder, whole, mixed = tiny.build_model(tmp_path / "model", "qwen3moe_wide", "f32"), tmp_path / "a", tmp_path / "b"
    lanefuse("export", model=folder, output=whole, type="f32")
    kinds = {"0.ffn_gate": "IQ3_S", "0.ffn_up": "Q4_K", "0.ffn_down": "Q5_K", "1.ffn_(gate|up|down)": "IQ4_NL"}
    choices = [word for name, kind in kinds.items() for word in ("--tensor-type", f"{name}_exps={kind}")]
    quantiser = llama_program("quantize")
    subprocess.run([quantiser, *choices, whole, mixed, "q8_0", "1"], check=True, capture_output=True)
    tensors = gguf.GGUFReader(mixed).tensors
    assert {tensor.tensor_type.name for tensor in tensors if "_exps" in tensor.name} == set(kinds.values())

    model = dequantised(folder, mixed)
    # The products round their input to 8 bits, which must matter far less than the quantisation of the weights does.
    steps, unquantised = our_reply(mixed), reference.load(folder)
    ours, quantisation = (float(errors(steps, logprobs(of, steps)).abs().median()) for of in (model, unquantised))
    record_property("ours", ours)
    record_property("the quantisation's", quantisation)
    assert ours <= quantisation / 3
