"""Code that asks for its GPU gets the target's answers, and the kernels that torch would pick there."""

import pytest
import torch

from floplens.protocol.trace import HOST, LINK

MIB = 2**20


def net(body, start="pass", top=""):
    return f"""
        {top}
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                {start}

            def forward(self, x):
                {body}
    """


@pytest.fixture
def figures(session, write):
    def count(source, input, **options):
        (model,) = session.profile(write(source), "Net()", input, **{"target": "a100", **options})._models
        assert model.ok, model.result.failure
        assert not any("path for a CPU" in message for _, message in model.figures.assumptions)
        return model.figures

    return count


def kernels_of(figures):
    return [figures.trace.kernels[number] for number in figures.trace.rows.kernel]


@pytest.mark.parametrize(
    ("target", "claim"),
    [
        (
            "a100",
            "x.is_cuda and not x.is_cpu and x.device == torch.device('cuda', 0) and x.get_device() == 0",
        ),
        ("a100", "self.fc.weight.is_cuda and x.type() == 'torch.cuda.FloatTensor'"),
        (
            "a100",
            "(x + 1).is_cuda and x.new_zeros(3).is_cuda and torch.ones_like(x).is_cuda and x[0].is_cuda",
        ),
        ("a100", "not torch.ones(3).is_cuda and not x.cpu().is_cuda and x.cpu().to(x.device).is_cuda"),
        ("a100", "torch.tensor([1.0], device='cuda').is_cuda and torch.ones(3).type_as(x).is_cuda"),
        ("a100", "torch.empty(3, device='meta').is_meta and not torch.ones_like(x, device='cpu').is_cuda"),
        ("a100", "torch.cuda.is_available() and torch.cuda.device_count() == 1"),
        ("a100", "'A100' in torch.cuda.get_device_name() and torch.cuda.get_device_capability() == (8, 0)"),
        ("a100", "torch.cuda.get_device_properties(0).total_memory == 80 * 2**30"),
        ("a100", "torch.cuda.memory_allocated() == 2 * 512 + 512"),
        ("a100", "torch.cuda.is_current_stream_capturing() is False"),
        ("a100", "torch.arange(4, device='cuda').int().histc(2, 0, 3).tolist() == [2, 2]"),
        ("t4", "torch.cuda.get_device_capability() == (7, 5) and not torch.cuda.is_bf16_supported(False)"),
        ("h100", "torch.cuda.get_device_capability() == (9, 0) and torch.cuda.is_bf16_supported()"),
        ("cpu", "not x.is_cuda and not torch.cuda.is_available() and x.cuda().device.type == 'cpu'"),
    ],
)
def test_questions_about_the_device_get_the_targets_answers(check, target, claim):
    model = check(
        net(f"assert {claim}; return x", "self.fc = nn.Linear(4, 4)"), "Net()", "2x4", target=target
    )
    assert model["assumptions"] == []


def test_the_accelerator_and_the_default_device_are_cuda(check):
    if not hasattr(torch, "accelerator"):
        pytest.skip("this torch has no torch.accelerator")
    source = """
        class Net(nn.Module):
            def forward(self, x):
                assert torch.accelerator.is_available() and torch.accelerator.device_count() == 1
                with torch.device(torch.accelerator.current_accelerator()), torch.cuda.device(0):
                    assert torch.ones(3).is_cuda and torch.get_default_device().type == "cuda"
                torch.accelerator.synchronize()
                assert not torch.ones(3).is_cuda
                return x
    """
    assert check(source, "Net()", "2x4", target="a100")["assumptions"] == []


def test_custom_fwd_casts_and_backward_sees_the_gpu(check):
    source = """
        class Wide(torch.autograd.Function):
            @staticmethod
            @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
            def forward(ctx, x):
                return x * 2  #= output_bytes=4 * 256 * 64

            @staticmethod
            @torch.amp.custom_bwd(device_type="cuda")
            def backward(ctx, gradient):
                assert gradient.is_cuda
                return gradient + torch.zeros(64, device=gradient.device)

        class Net(nn.Linear):
            def forward(self, x):
                return Wide.apply(super().forward(x))
    """
    check(source, "Net(64, 64)", "256x64", target="a100", precision="amp-bf16", train=True)


def test_a_path_that_needs_a_missing_extension_gives_way_to_the_other_and_says_so(check):
    source = """
        class Net(nn.Module):
            def forward(self, x):
                if x.is_cuda:
                    import no_such_extension
                return x @ x  #= macs=8**3
    """
    (note,) = check(source, "Net()", "8x8", target="a100")["assumptions"]
    assert "path for a CPU is counted" in note["message"] and "no_such_extension" in note["message"]


# Kernels

GROUPED = torch.__version__ >= "2.5"


@pytest.mark.parametrize(
    ("target", "precision", "arguments", "kernel"),
    [
        ("a100", "bf16", "x, x, x", "flash"),
        ("a100", "fp32", "x, x, x", "efficient"),
        ("a100", "fp16", "x, x, x, x[0, 0] @ x[0, 0].T > 0", "efficient"),
        ("a100", "bf16", "x[:, :, :9], x, x, is_causal=True", "efficient"),
        ("a100", "bf16", "x.double(), x.double(), x.double()", None),
        ("t4", "fp16", "x, x, x", "efficient"),
        ("t4", "bf16", "x, x, x", None),
        ("v100-pcie", "bf16", "x, x, x", None),
        ("a100", "bf16", "x, x[:, :2], x[:, :2], enable_gqa=True", "flash"),
        (
            "a100",
            "fp32",
            "x, x[:, :2], x[:, :2], enable_gqa=True",
            "efficient" * (torch.__version__ >= "2.14"),
        ),
    ],
)
def test_attention_runs_the_kernel_that_torch_would_pick(figures, target, precision, arguments, kernel):
    if "gqa" in arguments and not GROUPED:
        pytest.skip("this torch has no grouped queries")
    source = net(f"return F.scaled_dot_product_attention({arguments})")
    found = figures(source, "2x8x2048x64", target=target, precision=precision)
    fused = [each.name for each in kernels_of(found) if each.kind == "attention"]
    assert fused == [f"aten::_scaled_dot_product_{kernel}_attention"] * bool(kernel)
    assert (found.memory.peak_bytes > 2 * 8 * 2048 * 2048 * 2) == (not kernel)


def test_the_code_can_choose_the_kernel_of_attention(figures):
    body = "with sdpa_kernel(SDPBackend.MATH): return F.scaled_dot_product_attention(x, x, x)"
    source = net(body, top="from torch.nn.attention import SDPBackend, sdpa_kernel")
    assert "attention" not in {
        each.kind for each in kernels_of(figures(source, "1x2x64x64", precision="bf16"))
    }


@pytest.mark.parametrize(
    ("top", "start", "dtype"),
    [
        ("torch.set_float32_matmul_precision('high')", "pass", "tf32"),
        ("", "pass", "float32"),
        ("torch.backends.cuda.matmul.allow_tf32 = True", "pass", "tf32"),
        ("", "torch.set_float32_matmul_precision('medium')", "tf32"),
        ("if torch.cuda.is_available(): torch.backends.cuda.matmul.allow_tf32 = True", "pass", "tf32"),
    ],
)
def test_tf32_that_the_code_sets_counts(figures, top, start, dtype):
    (product,) = kernels_of(figures(net("return x @ x", start, top), "4096x4096", target="h100"))
    assert product.dtype == dtype


def test_the_block_mask_of_flex_attention_lowers_its_time(figures):
    pytest.importorskip("torch.nn.attention.flex_attention")

    def total(mask):
        top = "from torch.nn.attention.flex_attention import create_block_mask, flex_attention"
        start = f"self.mask = create_block_mask(lambda b, h, q, k: {mask}, None, None, 16384, 16384)"
        source = net("return flex_attention(x, x, x, block_mask=self.mask)", start, top)
        return figures(source, "2x16x16384x128", precision="bf16").total

    full, window = total("q >= 0"), total("(q >= k) & (q - k < 2048)")
    assert window.macs == full.macs
    assert window.forecast_s / full.forecast_s == pytest.approx(2048 / 16384, rel=0.25)


def test_a_compiled_block_mask_holds_no_value_for_each_score(figures):
    pytest.importorskip("torch.nn.attention.flex_attention")

    def counted(mask):
        top = "from torch.nn.attention.flex_attention import create_block_mask, flex_attention"
        made = f"torch.compile(create_block_mask)(lambda b, h, q, k: {mask}, 1, None, 8192, 8192, x.device)"
        body = f"return flex_attention(x, x, x, block_mask={made})"
        return figures(net(body, "self.ids = torch.arange(8192).cuda() // 1024", top), "1x64x8192x128")

    full, documents = counted("q >= 0"), counted("self.ids[q] == self.ids[k]")
    assert documents.total.forecast_s / full.total.forecast_s == pytest.approx(1 / 8, rel=0.25)
    assert documents.memory.peak_bytes < 2 * 64 * 8192 * 128 * 4 + 8192**2


# Memory and streams


def test_offloaded_activations_leave_the_gpu(figures):
    start = (
        "self.layers = nn.Sequential(*(nn.Tanh() for _ in range(16))); self.w = nn.Parameter(torch.ones(1))"
    )
    kept, offloaded = (
        figures(net(f"with {region}: return self.layers(x * self.w)", start), "4096x1024", train=True)
        for region in ("torch.enable_grad()", "torch.autograd.graph.save_on_cpu(pin_memory=True)")
    )
    assert kept.memory.peak_bytes > 17 * 16 * MIB > 3 * offloaded.memory.peak_bytes
    assert offloaded.memory.host_peak_bytes >= 16 * 16 * MIB
    assert offloaded.total.forecast_s > 2 * 16 * 16 * MIB / 32e9 > kept.total.forecast_s


def test_a_table_on_the_host_is_not_in_the_peak(figures):
    start = "self.table = nn.Embedding(10**6, 64).cpu(); self.fc = nn.Linear(64, 64)"
    found = figures(net("return self.fc(self.table(x.cpu()).cuda())", start), "torch.randint(9, (8,))")
    assert found.memory.peak_bytes < MIB and found.memory.host_peak_bytes >= 4 * 64 * 10**6
    assert [each.runs_on for each in kernels_of(found)][:3] == [LINK, HOST, LINK]


def test_a_storage_can_be_freed_and_grown_again(figures):
    body = """y = x + 1
                y.untyped_storage().resize_(0)
                assert y.untyped_storage().size() == 0
                (x + 2).sum()
                y.untyped_storage().resize_(16 * 2**20)
                return y.copy_(x)"""
    assert figures(net(body), "4096x1024").memory.peak_bytes == 2 * 16 * MIB + 512


def test_a_copy_on_another_stream_hides_behind_a_product(figures):
    body = """with torch.cuda.stream({}):
                    w = self.w.to("cuda", non_blocking=True)
                y = x @ x
                torch.cuda.current_stream().wait_stream(self.side)
                return y[0, 0] + w[0]"""
    start = "self.side, self.w = torch.cuda.Stream(), torch.zeros(2**27).pin_memory()"
    hidden, exposed = (
        figures(net(body.format(stream), start), "8192x8192") for stream in ("self.side", None)
    )
    assert hidden.trace.rows.stream[:2] == [1, 0] and len(hidden.trace.waits) == 1
    assert exposed.total.forecast_s - hidden.total.forecast_s == pytest.approx(2**29 / 25e9, rel=0.1)


@pytest.mark.slow
def test_a_graph_of_many_steps_is_freed(check):
    source = """
        class Net(nn.RNNCell):
            def forward(self, x):
                h = None
                for _ in range(20_000):
                    h = super().forward(x, h)
                return h
    """
    total = check(source, "Net(256, 256)", "128x256", train=True, target="a100", timeout_s=300)["total"]
    assert total["macs"] == (5 * 20_000 - 1) * 128 * 256 * 256


# torch's own parallelism

MESH = """import torch.distributed as dist
        from torch.distributed.device_mesh import init_device_mesh
        def mesh():
            if not dist.is_initialized():
                dist.init_process_group("nccl", rank=0, world_size=8)
            return init_device_mesh("cuda", (8,))"""
BLOCK = "nn.Sequential(nn.Linear(1024, 4096, bias=False), nn.Linear(4096, 1024, bias=False))"


def test_tensor_parallelism_gives_one_ranks_figures(figures):
    pytest.importorskip("torch.distributed.tensor.parallel")
    start = f"""from torch.distributed.tensor import parallel as tp
                styles = {{"0": tp.ColwiseParallel(), "1": tp.RowwiseParallel()}}
                self.block = tp.parallelize_module({BLOCK}, mesh(), styles)"""
    found = figures(net("return self.block(x) + 1", start, MESH), "512x1024", train=True)
    assert found.total.macs == 5 * 512 * 1024 * 4096 // 8
    assert found.memory.optimizer_bytes == 2 * found.memory.weights_bytes == 2 * 2 * 4 * 1024 * 4096 // 8
    assert [each.exchange.ranks for each in kernels_of(found) if each.exchange] == [8]
    assert any("one rank" in message for _, message in found.assumptions)


@pytest.mark.parametrize(
    "wrap",
    [
        "[fsdp.fully_shard(each, mesh=mesh()) for each in (*blocks, blocks)][-1]",
        "fsdp.FullyShardedDataParallel(blocks, device_mesh=mesh(), device_id=0, use_orig_params=True, "
        "auto_wrap_policy=lambda module, recurse, **_: recurse or module in list(blocks))",
    ],
)
def test_fsdp_holds_few_blocks_at_a_time(figures, wrap):
    if "fully_shard" in wrap and torch.__version__ < "2.6":
        pytest.skip("this torch has no fully_shard")
    start = f"""from torch.distributed import fsdp
                blocks = nn.Sequential(*({BLOCK} for _ in range(16)))
                self.blocks = {wrap}"""
    found = figures(net("return self.blocks(x)", start, MESH), "8x1024", train=True, optimizer="sgd")
    whole = 16 * 2 * 4 * 1024 * 4096
    assert found.total.macs == (3 * 32 - 1) * 8 * 1024 * 4096
    assert 2 * whole / 8 < found.memory.peak_bytes < 0.7 * whole
    assert sum(each.kind == "collective" for each in kernels_of(found)) >= 3 * 16 - 1


def test_a_second_model_with_an_equal_mesh_has_its_own_groups(session, write):
    pytest.importorskip("torch.distributed.tensor.parallel")
    source = f"""
        {MESH}
        from torch.distributed.tensor import parallel as tp
        # floplens: split(2)(torch.randn(8, 1024))
        # floplens: split(1)(torch.randn(8, 1024))
        def split(meshes):
            last = [init_device_mesh("cuda", (2, 4), mesh_dim_names="ab") for _ in range(meshes)][-1]["b"]
            styles = {{"0": tp.ColwiseParallel(), "1": tp.RowwiseParallel()}}
            return tp.parallelize_module({BLOCK}, last, styles)
    """
    models = session.profile(write(source), train=True, target="a100").to_dict()["models"]
    assert [each["error"] for each in models] == [None, None]
