"""Cost lands on the right lines and layers, however the model is written."""

import pytest

STEP = 4 * 64 * 64


def layers_of(model):
    return {layer["path"]: (layer["calls"], layer["cost"]["macs"]) for layer in model["layers"]}


def test_a_line_has_all_beneath_it_summed_over_its_runs(check):
    model = check(
        """
        def twice(layer, x):
            return layer(layer(x))  #= calls=4; macs=8 * 4 * 64 * 64

        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(3))

            def forward(self, x):
                for layer in self.layers:
                    x = twice(layer, x)  #= calls=3; macs=6 * 4 * 64 * 64; params=3 * 65 * 64
                return torch.cat(
                    [twice(self.layers[0], x), x],  #= calls=1; params=65 * 64
                    dim=1,
                )
        """,
        "Net()",
        "4x64",
    )
    assert layers_of(model) == {
        "": (1, 8 * STEP),
        "layers": (0, 8 * STEP),
        "layers.0": (4, 4 * STEP),
        "layers.1": (2, 2 * STEP),
        "layers.2": (2, 2 * STEP),
    }


def test_recursion_counts_once(check):
    check(
        """
        class Net(nn.Module):
            def forward(self, x, depth=3):
                y = x @ x  #= calls=4; macs=4 * 8**3
                return self(y, depth - 1) if depth else y  #= macs=3 * 8**3
        """,
        "Net()",
        "8x8",
    )


def test_a_shared_layer_has_one_row_and_each_user_has_its_own_share(check):
    model = check(
        """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                trunk = nn.Linear(64, 64)
                self.left, self.right = nn.Sequential(trunk), nn.Sequential(trunk)

            def forward(self, x):
                return self.left(x), self.right(x[:1])
        """,
        "Net()",
        "4x64",
    )
    assert model["total"]["params"] == 65 * 64
    assert layers_of(model) == {
        "": (1, 5 * 64 * 64),
        "left": (1, STEP),
        "left.0": (2, 5 * 64 * 64),
        "right": (1, 64 * 64),
    }


def test_a_shared_layer_that_no_layer_holds_charges_each_caller_with_its_own_calls(check):
    model = check(
        """
        SHARED = nn.Linear(64, 64)

        class Block(nn.Module):
            def forward(self, x):
                return SHARED(x)

        class Net(nn.Sequential):
            def __init__(self):
                super().__init__(Block(), Block(), Block())
        """,
        "Net()",
        "4x64",
    )
    assert layers_of(model) == {
        "": (1, 3 * STEP),
        "0": (1, STEP),
        "0.<Linear>": (3, 3 * STEP),
        "1": (1, STEP),
        "2": (1, STEP),
    }


WAYS = {
    "through forward": ("nn.Linear(64, 64)", "self.fc.forward(x)", "fc"),
    "lazy": ("nn.LazyLinear(64)", "self.fc(x)", "fc"),
    "made in the call": ("None", "(self.fc or setattr(self, 'fc', nn.Linear(64, 64)) or self.fc)(x)", "fc"),
    "in a plain list": ("[nn.Linear(64, 64)]", "self.fc[0](x)", "<Linear>"),
    "copied": (
        "copy.deepcopy(nn.BatchNorm1d(10**9)) and copy.deepcopy(nn.Linear(64, 64))", "self.fc(x)", "fc"),
    "parametrised": ("nn.utils.parametrizations.weight_norm(nn.Linear(64, 64))", "self.fc(x)", "fc"),
    "pruned": ("prune.random_unstructured(nn.Linear(64, 64), 'weight', 0.5)", "self.fc(x)", "fc"),
    "on a GPU": ("nn.Linear(64, 64, device='cuda:1').to(0)", "self.fc(x.cuda(non_blocking=True))", "fc"),
    "legacy types": (
        "nn.Linear(64, 64)", "self.fc(torch.cuda.FloatTensor(4, 64).type('torch.cuda.FloatTensor'))", "fc"),
    "on meta": ("nn.Linear(64, 64, device='meta').to_empty(device='cuda')", "self.fc(x)", "fc"),
    "compiled": ("torch.compile(nn.Linear(64, 64), mode='max-autotune')", "self.fc(x)", "fc._orig_mod"),
    "scripted": ("torch.jit.script(nn.Linear(64, 64))", "self.fc(x)", "fc"),
    "data parallel": ("nn.DataParallel(nn.Linear(64, 64), [0, 1])", "self.fc(x)", "fc.module"),
    "distributed": ("nn.parallel.DistributedDataParallel(nn.Linear(64, 64))", "self.fc(x)", "fc.module"),
    "inference mode": ("nn.Linear(64, 64)", "torch.inference_mode()(self.fc)(x)", "fc"),
    "vectorised": ("nn.Linear(64, 64)", "torch.vmap(self.fc)(x)", "fc"),
    "initialised": ("nn.Linear(64, 64).apply(initialise)", "self.fc(x)", "fc"),
}  # fmt: skip


@pytest.mark.parametrize("way", WAYS)
def test_any_way_of_writing_a_layer(check, way):
    built, called, path = WAYS[way]
    model = check(
        f"""
        import copy
        from torch.nn.utils import prune

        def initialise(layer):
            for fill in (nn.init.trunc_normal_, nn.init.orthogonal_, nn.init.xavier_normal_):
                fill(layer.weight)
                fill(torch.empty(10**5, 10**5))

        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.fc = {built}

            def forward(self, x):
                return {called}  #= macs=4 * 64 * 64
        """,
        "Net()",
        "4x64",
    )
    assert layers_of(model)[path] == (1, STEP)
    assert model["total"]["params"] >= 65 * 64


def test_collectives_run_without_a_process_group(check):
    check(
        """
        import torch.distributed as dist

        class Net(nn.Module):
            def forward(self, x):
                parts = [torch.empty_like(x) for _ in range(dist.get_world_size())]  #= assumed: one process
                dist.all_gather(parts, x)  #= assumed: Communication is not counted
                dist.all_reduce(x, async_op=True).wait()  #= assumed: one process
                return x @ torch.cat(parts).T  #= macs=4 * 64 * 4
        """,
        "Net()",
        "4x64",
    )


def test_gradients_taken_inside_forward_count(check):
    check(
        """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.energy = nn.Linear(64, 64)

            @torch.enable_grad()
            def forward(self, x):
                energy = self.energy(x.requires_grad_()).sum()  #= macs=4 * 64 * 64
                return torch.autograd.grad(energy, x, create_graph=True)  #= macs=4 * 64 * 64
        """,
        "Net()",
        "4x64",
    )


def test_outputs_count_each_storage_once_through_any_nesting(check):
    model = check(
        """
        import dataclasses

        @dataclasses.dataclass(slots=True)
        class Pair:
            whole: torch.Tensor
            rest: dict

        class Net(nn.Module):
            def forward(self, batch, *, scale):
                y = batch["x"] * scale
                return [Pair(y, {"view": y[:1], "other": (y[0] + 1, None)})]
        """,
        "Net()",
        "{'x': torch.randn(10, 100)}, scale=2",
    )
    assert model["total"]["output_bytes"] == 4096 + 512
    assert model["total"]["output_elements"] == 1000 + 100 + 100


def test_cuda_autocast_has_its_own_rules(check):
    source = """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.fc = nn.Linear(64, 64)
                self.lstm = nn.LSTM(64, 64)

            def forward(self, x):
                with torch.autocast("cuda"):
                    y = self.fc(x)  #= output_bytes={narrow} * 256 * 64
                    y.softmax(-1)  #= output_bytes=4 * 256 * 64
                    y.exp()  #= output_bytes=4 * 256 * 64
                    F.layer_norm(y, (64,))  #= output_bytes=4 * 256 * 64
                    with torch.autocast(x.device.type, enabled=False):
                        return self.fc(x)  #= output_bytes=4 * 256 * 64
    """
    check(source.format(narrow=2), "Net()", "256x64", target="h100")
    check(source.format(narrow=4), "Net()", "256x64", target="cpu")  # where torch switches it off


def test_a_shape_error_says_what_was_expected_and_what_came(check):
    check(
        """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.body = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Conv2d(16, 8, 3))

            def forward(self, x):
                return self.body(x)  #= error: body.1 (Conv2d 16→8 k3) expects 16 channels, but got 8
        """,
        "Net()",
        "1x3x9x9",
    )


def test_mixed_types_fail_as_they_would_for_real(check):
    check(
        """
        class Net(nn.Module):
            def forward(self, x):
                return F.linear(x.half(), x, x[:, 0])  #= error: same dtype
        """,
        "Net()",
        "4x4",
    )
