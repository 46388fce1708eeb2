"""Each operator's figures, as arithmetic that a reader can verify."""

import pytest
import torch

CONV = 16 * 32 * 32  # the outputs of the first case
LAYERS = [
    (
        "nn.Conv2d(3, 16, 3, padding=1)",
        "1x3x32x32",
        {
            "macs": CONV * 27,
            "flops": 2 * CONV * 27 + CONV,
            "madds": CONV * 2 * 27,
            "dma_input": CONV * 27,
            "dma_weights": 16 * 27 + 16,
            "dma_output": CONV,
            "bytes_read": 4 * (3 * 32 * 32 + 16 * 27 + 16),
            "bytes_written": 4 * CONV,
        },
    ),
    ("nn.Conv1d(8, 12, 5, groups=4, bias=False)", "2x8x50", {"madds": 2 * 12 * 46 * (2 * 2 * 5 - 1)}),
    ("nn.Conv2d(3, 4, 3)", "3x8x8", {"macs": 4 * 6 * 6 * 27}),
    ("nn.Conv3d(4, 6, 3, dilation=2)", "1x4x8x8x8", {"macs": 6 * 4**3 * 4 * 27}),
    (
        "nn.ConvTranspose2d(16, 8, 4, stride=2, padding=1, groups=2)",
        "1x16x10x10",
        {"macs": 100 * 16 * 4 * 16, "dma_weights": 16 * 4 * 16 + 8 + 2 * 5, "dma_input": 8 * 400 * 8 * 16},
    ),
    ("nn.Linear(100, 37, bias=False)", "4x100", {"madds": 4 * 37 * 199, "dmas": 400 + 3700 + 148}),
    ("nn.Linear(6, 5)", "torch.randn(3, 6, 7).mT", {"madds": 21 * 5 * 12, "dmas": 126 + 35 + 105}),
    ("nn.Bilinear(10, 12, 7)", "2x10, 2x12", {"madds": 2 * 7 * 2 * (10 * 12 + 12)}),
    ("nn.Embedding(1000, 64)", "2x5", {"bytes_read": 10 * 64 * 4 + 10 * 8, "flops": 0}),
    ("nn.BatchNorm2d(16)", "1x16x9x9", {"flops": 4 * 1296, "dma_weights": 4 * 16 + 2}),
    ("nn.LayerNorm(32)", "4x32", {"flops": 7 * 128, "bytes_read": 4 * (128 + 64), "bytes_written": 512}),
    ("nn.RMSNorm(32)", "4x32", {"flops": 4 * 128}),
    ("nn.ReLU(inplace=True)", "2x50", {"flops": 100, "dmas": 100, "bytes_written": 400}),
    ("nn.Tanh()", "2x50", {"dmas": 300}),
    ("nn.Dropout()", "2x50", {"dmas": 201, "flops": 0, "bytes_read": 0}),
    ("nn.Identity()", "2x50", {"dmas": 100, "output_bytes": 512}),
    ("nn.Softmax(1)", "3x50", {"flops": 3 * (3 * 50 - 1)}),
    ("nn.MaxPool1d(3, 2)", "1x8x17", {"flops": 64 * 2, "dmas": 64 * 3 + 64}),
    ("nn.AvgPool3d(2)", "1x2x4x4x4", {"flops": 16 * 8}),
    ("nn.AdaptiveAvgPool2d(1)", "1x8x7x7", {"flops": 8 * 49, "dmas": 8 * 49 + 8}),
    ("nn.AdaptiveMaxPool1d(3)", "1x1x7", {"flops": 3 * 2, "dma_input": 3 * (7 % 3 + 1)}),
    ("nn.Upsample(scale_factor=2, mode='bilinear')", "1x4x6x6", {"flops": 7 * 576}),
    ("nn.LSTM(8, 16, 2, proj_size=4)", "5x3x8", {"macs": 15 * (64 * (8 + 4) + 64 * (4 + 4) + 2 * 64)}),
    ("nn.GRU(8, 16, bidirectional=True)", "5x8", {"macs": 5 * 2 * 48 * (8 + 16)}),
    ("nn.RNN(8, 16, batch_first=True)", "3x5x8", {"macs": 15 * 16 * (8 + 16)}),
    ("nn.LSTMCell(8, 16)", "3x8", {"macs": 3 * 64 * (8 + 16)}),
    ("nn.MultiheadAttention(32, 4, kdim=8, vdim=8)", "5x2x32, 7x2x8, 7x2x8",
     {"macs": 2 * 10 * 32 * 32 + 2 * 14 * 8 * 32 + 2 * 2 * 5 * 7 * 32}),
    ("nn.TransformerDecoderLayer(32, 4, 64)", "5x1x32, 7x1x32",
     {"macs": 6 * 5 * 32 * 32 + 2 * 7 * 32 * 32 + 2 * 5 * (5 + 7) * 32 + 2 * 5 * 32 * 64}),
]  # fmt: skip


@pytest.mark.parametrize(("layer", "shapes", "expected"), LAYERS, ids=[case[0] for case in LAYERS])
def test_layer(session, layer, shapes, expected):
    if "RMSNorm" in layer and not hasattr(torch.ops.aten, "_fused_rms_norm_backward"):
        pytest.skip("this torch runs it as several kernels")
    (model,) = session.profile("torch.nn", layer, shapes).to_dict()["models"]
    assert model["uncounted"] == []
    assert {name: model["total"][name] for name in expected} == expected


@pytest.mark.parametrize("target", ["h100", "cpu"])
def test_products_of_every_kind(check, target):
    model = check(
        """
        class Net(nn.Module):
            def forward(self, a, b):
                a[0] @ a[0, 0]  #= macs=32 * 64
                a[0, 0] @ a[0, 1]  #= macs=64; madds=127
                a @ b  #= macs=4 * 32 * 64 * 16
                torch.addbmm(torch.zeros(32, 16), a, b)  #= macs=4 * 32 * 64 * 16
                torch.zeros(4, 32, 16).baddbmm_(a, b)  #= macs=4 * 32 * 64 * 16
                torch.mm(a[0], b[0], out=torch.empty(0))  #= macs=32 * 64 * 16
                torch.einsum("bij,bjk->ik", a, b)  #= macs=4 * 32 * 64 * 16
                torch.tensordot(a, b, dims=([0, 2], [0, 1]))  #= macs=4 * 32 * 64 * 16
                torch._int_mm(a[0].to(torch.int8), b[0].to(torch.int8))  #= macs=32 * 64 * 16
                x, w = a[0].to(torch.float8_e4m3fn), b[0].to(torch.float8_e4m3fn).T.contiguous().T
                one = torch.ones(())
                torch._scaled_mm(x, w, scale_a=one, scale_b=one, out_dtype=torch.half)  #= macs=32 * 64 * 16
                sparse = torch.eye(32).to_sparse()
                torch.sparse.mm(sparse, a[0])  #= macs=32 * 64
                sparse.to_sparse_csr() @ a[0]  #= macs=32 * 64
                F.scaled_dot_product_attention(a[None], a[None], a[None])  #= macs=2 * 4 * 32 * 32 * 64
                F.scaled_dot_product_attention(a, a, a, is_causal=True)  #= macs=2 * 4 * 32 * 32 * 64
                return a.transpose(1, 2)[:, :3]  #= flops=0; bytes_read=0
        """,
        "Net()",
        "4x32x64, 4x64x16",
        target=target,
    )
    assert model["uncounted"] == []


@pytest.mark.skipif(not hasattr(torch, "_grouped_mm"), reason="this torch has none")
@pytest.mark.parametrize("target", ["h100", "cpu"])
def test_a_grouped_product_counts_each_row_once(check, target):
    source = """
        class Net(nn.Module):
            def forward(self, a, b):
                ends = torch.tensor([8, 16, 24, 32], dtype=torch.int32)
                return torch._grouped_mm(a, b, offs=ends)  #= macs=32 * 64 * 16
    """
    check(source, "Net()", "32x64, 4x64x16", target=target)


def test_traffic_is_the_least_that_the_kernel_needs(check):
    check(
        """
        class Net(nn.Module):
            def forward(self, x):
                x + x[:1].expand(64, 32)  #= bytes_read=4 * (64 * 32 + 32)
                x[torch.tensor([1, 5])]  #= bytes_read=4 * 2 * 32 + 2 * 8
                x[:2].copy_(x[2:4])  #= bytes_read=4 * 2 * 32; bytes_written=4 * 2 * 32
                x.index_add_(0, torch.tensor([3]), x[:1])  #= flops=32; bytes_written=4 * 32
                torch.fft.fft(x.to(torch.complex64))  #= flops=64 * 5 * 32 * 5
                return x.half()  #= bytes_written=2 * 64 * 32
        """,
        "Net()",
        "64x32",
    )


def test_a_sparse_product_far_too_large_to_hold_counts_by_entry(check):
    check(
        """
        class Net(nn.Module):
            def forward(self, edges, x):
                graph = torch.sparse_coo_tensor(edges, x.new_ones(10**9), (10**8, 10**8))
                return torch.sparse.mm(graph, x)  #= macs=10**9 * 128
        """,
        "Net()",
        "torch.randint(0, 10**8, (2, 10**9)), torch.randn(10**8, 128)",
    )


def test_flex_attention_is_one_kernel(check):
    pytest.importorskip("torch.nn.attention.flex_attention")
    model = check(
        """
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention

        attend = torch.compile(flex_attention)

        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.scale = nn.Parameter(torch.ones(1))
                self.mask = create_block_mask(lambda b, h, q, k: q >= k, None, None, 4096, 4096)

            def forward(self, q):
                q = q * self.scale
                return attend(q, q, q, block_mask=self.mask)  #= assumed: counts as compiled
        """,
        "Net()",
        "1x8x4096x64",
        train=True,
    )
    assert model["total"]["macs"] == 3 * 2 * 8 * 4096 * 4096 * 64
    assert model["memory"]["peak_bytes"] < 4 * 8 * 4096 * 4096 / 4


CUSTOM = """
    import floplens

    @torch.library.custom_op("mine::mix", mutates_args=())
    def mix(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        return x @ w

    class Net(nn.Module):
        def forward(self, x):
            return mix(x, x.T).relu()
"""


def test_an_operator_without_a_formula_is_named_on_its_line(check):
    model = check(CUSTOM, "Net()", "4x8")
    assert model["uncounted"] == ["mine::mix"]
    assert [row["uncounted"] for row in model["lines"]] == [["mine::mix"]]


def test_a_users_formula_counts_and_follows_its_edits(check):
    for factor in (1, 3):
        formula = f"""
    @floplens.formula("mine::mix")
    def _(x, w):
        return {factor} * x.numel() * w.shape[1]
        """
        model = check(CUSTOM + formula, "Net()", "4x8")
        assert (model["uncounted"], model["total"]["macs"]) == ([], factor * 4 * 8 * 4)


def test_a_formula_for_one_of_torchs_operators_counts_though_its_shapes_are_known(check):
    source = """
        import floplens
        {}

        class Net(nn.Module):
            def forward(self, x):
                return x.exp()  #= macs={}
    """
    for line, macs in (("", 0), ("floplens.formula('aten::exp')(lambda x: x.numel())", 300 * 300), ("", 0)):
        check(source.format(line, macs), "Net()", "300x300")


def test_a_formula_that_returns_nonsense_is_an_error(session, write):
    path = write(CUSTOM + "\n    floplens.formula(mix)(lambda x, w: {'mac': 1})\n")
    (model,) = session.profile(path, "Net()", "4x8").to_dict()["models"]
    assert "'mac'" in model["error"]["message"]
