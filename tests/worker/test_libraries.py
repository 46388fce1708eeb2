"""Tensor subclasses, higher-order operators, and what needs a GPU to install or to launch."""

import pytest
import torch

from worker.test_machine import net

WIDE = "nn.Linear(1024, 4096, bias=False)"
WEIGHTS = 1024 * 4096


def counted(session, write, source, input, **options):
    report = session.profile(write(source), "Net()", input, **{"target": "a100", **options})
    (model,) = report.to_dict()["models"]
    assert model["error"] is None
    assert not any("path for a CPU" in note["message"] for note in model["assumptions"])
    return model


@pytest.fixture
def count(session, write):
    return lambda *args, **options: counted(session, write, *args, **options)


@pytest.mark.parametrize(
    ("top", "call"),
    [
        ("from flash_attn import flash_attn_func as attend", "attend(x, x, x, causal=True)"),
        ("import flash_attn", "flash_attn.flash_attn_qkvpacked_func(torch.stack([x, x, x], 2))"),
        ("import xformers.ops as xops", "xops.memory_efficient_attention(x, x, x)"),
        (
            "from xformers.ops import LowerTriangularMask, memory_efficient_attention as attend",
            "attend(x, x, x, attn_bias=LowerTriangularMask())",
        ),
    ],
)
@pytest.mark.parametrize("train", [False, True])
def test_attention_packages_count_as_fused_attention(count, top, call, train):
    start = "self.w = nn.Parameter(torch.ones(1))"
    ours, torchs = (
        count(net(f"x = x * self.w; return {code}", start, top), "2x4096x8x64", precision="bf16", train=train)
        for code in (call, "F.scaled_dot_product_attention(*[x.transpose(1, 2)] * 3)")
    )
    assert ours["total"]["macs"] == torchs["total"]["macs"] >= 2 * 2 * 8 * 4096 * 4096 * 64
    assert ours["uncounted"] == [] and ours["memory"]["peak_bytes"] < 2 * 8 * 4096 * 4096


TRITON = """
    import triton
    import triton.language as tl
    {}

    @triton.autotune([triton.Config(dict(BLOCK=block)) for block in (256, 512)], key=["n"])
    @triton.jit
    def double(source, target, n, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(target + at, 2 * tl.load(source + at, mask=at < n), mask=at < n)

    class Net(nn.Module):
        def forward(self, x):
            y = torch.empty_like(x)
            grid = lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)
            double[grid](x, y, x.numel())  #= bytes_read=4 * 2**20; bytes_written=4 * 2**20; flops={}
            return y
"""


def test_a_triton_launch_is_a_row_that_a_formula_can_count(check):
    assert check(TRITON.format("", 0), "Net()", "1024x1024", target="a100")["uncounted"] == ["triton::double"]
    formula = "import floplens; floplens.formula('triton::double')(lambda x, y, n, **_: dict(flops=n))"
    assert check(TRITON.format(formula, 2**20), "Net()", "1024x1024", target="a100")["uncounted"] == []


def test_liger_kernels_run_and_never_hold_all_the_logits(count):
    pytest.importorskip("liger_kernel")
    start = """if {}: apply_liger_kernel_to_llama()
                sizes = dict(hidden_size=256, intermediate_size=512, num_hidden_layers=2, vocab_size=65536)
                self.llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))"""
    top = "import transformers; from liger_kernel.transformers import apply_liger_kernel_to_llama"
    plain, fused = (
        count(
            net("return self.llama(x, labels=x).loss", start.format(flag), top),
            "torch.randint(9, (4, 2048))",
            train=True,
        )
        for flag in (False, True)
    )
    assert fused["total"]["macs"] == pytest.approx(plain["total"]["macs"], rel=0.01)
    assert fused["memory"]["peak_bytes"] < 4 * 8192 * 65536 < plain["memory"]["peak_bytes"]
    assert fused["uncounted"] and all(name.startswith("triton::") for name in fused["uncounted"])


@pytest.mark.parametrize(
    ("package", "start", "bits"),
    [
        ("bitsandbytes", "self.fc = bitsandbytes.nn.LinearNF4(1024, 4096, False, torch.bfloat16)", 4),
        ("bitsandbytes", "self.fc = bitsandbytes.nn.Linear8bitLt(1024, 4096, False, False, 6.0)", 8),
        (
            "torchao",
            f"self.fc = {WIDE}.bfloat16(); from torchao import quantization as q; "
            "q.quantize_(self, q.Int8WeightOnlyConfig())",
            8,
        ),
        ("torch", f"self.fc = torch.ao.quantization.quantize_dynamic(nn.Sequential({WIDE}))", 8),
    ],
)
@pytest.mark.parametrize("rows", [1, 64])
def test_quantised_layers_have_their_true_parameters_bytes_and_macs(count, package, start, bits, rows):
    pytest.importorskip(package)
    dtype = "float32" if package == "torch" else "bfloat16"
    source = net("return self.fc(x)", start, f"import {package}")
    model = count(source, f"torch.randn({rows}, 1024, dtype=torch.{dtype})")
    assert (model["total"]["params"], model["total"]["macs"]) == (WEIGHTS, rows * WEIGHTS)
    assert model["memory"]["weights_bytes"] == pytest.approx(WEIGHTS * bits / 8, rel=0.07)
    assert model["uncounted"] == []


@pytest.mark.skipif("fbgemm" not in torch.backends.quantized.supported_engines, reason="needs fbgemm")
def test_a_model_is_quantised_statically_without_its_values(count):
    pytest.importorskip("torchvision")
    start = "self.net = torchvision.models.quantization.resnet18(quantize=True)"
    model = count(net("return self.net(x)", start, "import torchvision"), "1x3x224x224", target="cpu")
    assert model["total"]["macs"] == 1_814_073_344
    assert model["memory"]["weights_bytes"] == pytest.approx(11.7e6, rel=0.02)


@pytest.mark.parametrize(
    ("module", "body", "steps"),
    [
        ("scan", "op.scan(lambda h, row: (self.fc(h) + row, h.clone()), x[0], x)[1]", 6),
        ("map", "op.map(self.fc, x)", 6),
        ("cond", "op.cond(torch.tensor(True), self.fc, lambda x: x * 2, (x,))", 6),
        (
            "while_loop",
            "op.while_loop(lambda n, h: n < 3, lambda n, h: (n + 1, self.fc(h)), (torch.tensor(0), x[0]))[1]",
            3,
        ),
    ],
)
@pytest.mark.parametrize("train", [False, True])
def test_higher_order_operators_count_what_they_run(count, module, body, steps, train):
    pytest.importorskip(f"torch._higher_order_ops.{module}")
    top = f"import importlib; op = importlib.import_module('torch._higher_order_ops.{module}')"
    model = count(net(f"return {body}", "self.fc = nn.Linear(512, 512)", top), "6x128x512", train=train)
    forward = steps * 128 * 512 * 512
    assert (
        2 * forward <= model["total"]["macs"] <= 3 * forward if train else model["total"]["macs"] == forward
    )


def test_an_exported_program_counts(count):
    start = "self.fc = torch.export.export(nn.Linear(64, 64), (torch.randn(8, 64),)).module()"
    assert count(net("return self.fc(x)", start), "8x64")["total"]["macs"] == 8 * 64 * 64


@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize(("precision", "target"), [("fp32", "a100"), ("bf16", "a100"), ("bf16", "t4")])
def test_jagged_sequences_attend_only_within_themselves(count, train, precision, target):
    if torch.__version__ < "2.6":
        pytest.skip("jagged tensors are a prototype in this torch")
    body = """x = torch.nested.nested_tensor_from_jagged(x, torch.tensor([0, 200, 800], device=x.device))
                q = self.fc(x).unflatten(-1, (4, 64)).transpose(1, 2)
                return F.scaled_dot_product_attention(q, q, q).transpose(1, 2).values()"""
    model = count(
        net(body, "self.fc = nn.Linear(256, 256)"),
        "800x256",
        train=train,
        precision=precision,
        target=target,
    )
    assert model["assumptions"] == []
    linear, attention = 800 * 256 * 256, 2 * 256 * (200**2 + 600**2)
    assert model["total"]["macs"] == (2 * linear + 3 * attention if train else linear + attention)


def test_a_sparse_gradient_stays_sparse(count):
    for table, call in (("Embedding", "x"), ("EmbeddingBag", "x.view(64, 8)")):
        source = net(f"return self.table({call})", f"self.table = nn.{table}(10**6, 64, sparse=True)")
        model = count(source, "torch.randint(10**6, (512,))", train=True, optimizer="sgd")
        assert model["memory"]["peak_bytes"] == pytest.approx(4 * 64 * 10**6, rel=0.01)


def test_made_up_tokens_do_not_end_a_generation(count):
    pytest.importorskip("transformers")
    start = """config = transformers.GPT2Config(vocab_size=512, n_embd=48, n_layer=1, eos_token_id=0)
                self.gpt = transformers.GPT2LMHeadModel(config)"""
    source = net("return self.gpt.generate(x, max_new_tokens=20)", start, "import transformers")
    assert count(source, "torch.randint(1, 9, (1, 5))")["layers"][0]["output_shapes"] == [[1, 25]]


def test_a_loop_that_waits_for_a_token_ends_and_says_so(count):
    body = """while self.fc(x).argmax().item() != 7:
                    pass
                return x"""
    model = count(net(body, "self.fc = nn.Linear(16384, 16384)"), "1x16384")
    assert any("stopped after" in note["message"] for note in model["assumptions"])
