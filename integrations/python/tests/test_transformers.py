"""attn_implementation="lanefuse", against transformers' own eager attention in small random models."""

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

import lanefuse

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = SIZES | {"vocab_size": 100, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.2}
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 16}
DECODERS = {
    "llama": DECODER,
    "gemma2": DECODER | {"sliding_window": 5, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 9},
    "gpt_oss": DECODER | {"sliding_window": 5, "num_local_experts": 2, "num_experts_per_tok": 1},
}
ENCODERS = {
    "bert": TEXT,
    "modernbert": TEXT | {"local_attention": 6, "cls_token_id": 1, "sep_token_id": 2},
}
MASKS = {
    "none": [[1] * 14] * 3,
    "right": [[1] * 14, [1] * 9 + [0] * 5, [1] * 2 + [0] * 12],
    "left": [[1] * 14, [0] * 5 + [1] * 9, [0] * 12 + [1] * 2],
}


def pair(kind, settings, device, auto=AutoModelForCausalLM):
    """The same model with our attention and with transformers'."""

    def make(implementation):
        torch.manual_seed(0)
        config = AutoConfig.for_model(kind, **settings)
        return auto.from_config(config, attn_implementation=implementation).to(device).eval()

    return make("lanefuse"), make("eager")


def assert_alike(models, is_real, **inputs):
    """Compares the real tokens' results, and the gradients that they cause."""

    def run(model):
        out = model(**inputs)[0][is_real]
        (out * torch.linspace(-1, 1, out.numel(), device=out.device).view_as(out)).mean().backward()
        return out, {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}

    torch.testing.assert_close(*map(run, models), rtol=1e-4, atol=1e-4)


def batch(device, padding):
    return torch.randint(3, 100, (3, 14), device=device), torch.tensor(MASKS[padding], device=device)


@pytest.mark.parametrize("padding", MASKS)
@pytest.mark.parametrize("kind", [*DECODERS, *ENCODERS])
def test_padded_batches(device, kind, padding):
    ids, mask = batch(device, padding)
    models = pair(kind, (DECODERS | ENCODERS)[kind], device, AutoModel)
    assert_alike(models, mask.bool(), input_ids=ids, attention_mask=mask)


def test_an_encoder_with_a_decoder(real_device):
    (ids, mask), (targets, target_mask) = batch(real_device, "left"), batch(real_device, "right")
    settings = TEXT | {"encoder_layers": 1, "decoder_layers": 1, "decoder_attention_heads": 4, "init_std": 0.2}
    inputs = {"decoder_input_ids": targets[:, :11], "decoder_attention_mask": target_mask[:, :11]}
    models = pair("bart", settings, real_device, AutoModel)
    assert_alike(models, target_mask[:, :11].bool(), input_ids=ids, attention_mask=mask, **inputs)


def test_images(real_device):
    models = pair("vit", SIZES | {"image_size": 32, "patch_size": 8, "initializer_range": 0.2}, real_device, AutoModel)
    assert_alike(models, ..., pixel_values=torch.randn(2, 3, 32, 32, device=real_device))


@pytest.mark.parametrize("with_offsets", [False, True])
def test_sequences_packed_into_one_row_do_not_see_each_other(real_device, with_offsets):
    ours, eager = pair("gemma2", DECODERS["gemma2"], real_device)
    rows = [{"input_ids": torch.randint(3, 100, [length]).tolist()} for length in (9, 3, 12)]
    packed = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=with_offsets)(rows)
    packed = {name: value.to(real_device) if torch.is_tensor(value) else value for name, value in packed.items()}
    expected = [eager(torch.tensor([row["input_ids"]], device=real_device)).logits for row in rows]
    torch.testing.assert_close(ours(**packed, use_cache=False).logits, torch.cat(expected, 1), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", DECODERS)
def test_generation_past_the_window(real_device, kind):
    ids, mask = batch(real_device, "left")
    options = {"min_new_tokens": 8, "max_new_tokens": 8, "output_logits": True, "return_dict_in_generate": True}
    found, expected = (m.generate(ids, attention_mask=mask, **options) for m in pair(kind, DECODERS[kind], real_device))
    torch.testing.assert_close(found.logits, expected.logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["AdamW", "Adafactor"])
def test_the_loss_follows_pytorchs_for_20_steps(real_device, name):
    ids, mask = batch(real_device, "right")

    def losses(model, module):
        # Older versions of transformers have only the second name.
        getattr(model.train(), "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
        optimizer = getattr(module, name)(model.parameters())
        for _ in range(20):
            loss = model(ids, attention_mask=mask, labels=ids.masked_fill(mask == 0, -100), use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            yield loss.item()

    ours, eager = pair("llama", DECODER, real_device)
    expected = list(losses(eager, torch.optim))
    assert expected[-1] < 0.5 * expected[0]
    assert list(losses(ours, lanefuse.optim)) == pytest.approx(expected, rel=0.01)


def test_what_the_kernels_cannot_do_is_refused():
    (ids, mask), (model, _) = batch("cpu", "left"), pair("llama", DECODER | {"attention_dropout": 0.1}, "cpu")
    with pytest.raises(NotImplementedError, match="ready-made attention_mask"):
        model(ids, attention_mask=torch.zeros(3, 1, 14, 14))
    with pytest.raises(NotImplementedError, match="static cache"):
        model.generate(ids, attention_mask=mask, max_new_tokens=3, cache_implementation="static")
    with pytest.raises(NotImplementedError, match="dropout"):
        model.train()(ids)


def test_padding_between_real_tokens_works_unless_a_window_slides_over_it():
    ids, mask = batch("cpu", "none")
    mask[1, 3:6] = 0
    assert_alike(pair("llama", DECODER, "cpu", AutoModel), mask.bool(), input_ids=ids, attention_mask=mask)
    for kind in ("gemma2", "modernbert"):
        with pytest.raises(NotImplementedError, match="between real tokens"):
            pair(kind, (DECODERS | ENCODERS)[kind], "cpu", AutoModel)[0](ids, attention_mask=mask)


@pytest.mark.parametrize("kind", ["bloom", "mpt", "xglm"])
def test_a_model_with_attention_of_its_own_is_told_the_remedy(kind):
    with pytest.raises((AttributeError, NotImplementedError), match="use another attn_implementation"):
        pair(kind, TEXT, "cpu")[0](batch("cpu", "none")[0])


def test_a_padded_batch_under_torch_compile(real_device):
    (ids, mask), (model, _) = batch(real_device, "left"), pair("llama", DECODER, real_device)
    found, expected = (f(ids, mask, use_cache=False).logits for f in (torch.compile(model, backend="eager"), model))
    torch.testing.assert_close(found, expected)
